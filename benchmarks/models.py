"""Built models against ONNX Runtime and OpenVINO, and against another release's builds.

Each model is built by the command, with an empty store. It is then loaded as users load it, checked
against ONNX Runtime, and raced against both peers in the same interleaved rounds.

Needs: pip install openvino onnxscript transformers safetensors
       pip uninstall openvino-telemetry
"""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from image_subjects import IMAGES
from rivals import Loaded, OnnxRuntime, OpenVino
from sequence_subjects import SEQUENCES
from subjects import GROUPS, SUBJECTS, Subject

from profiler.backends.registry import resolve_target, runtime_for
from profiler.measure.kernel import Kernel
from profiler.measure.runner import Runner
from profiler.measure.timer import race
from profiler.measure.timing import Timing
from profiler.models.checking.cuts import continued
from profiler.models.checking.references import expecting, with_sensitivity
from profiler.models.dataflow import Probe
from profiler.models.rewriting.witness import WITNESS
from profiler.models.samples import ModelWorkload, nudged
from profiler.models.sources import Source
from profiler.operations.cases import Case

_COMMAND = Path(sys.executable).with_name("dispatch-profiler")
GROUPS["sequences"] = SEQUENCES
SUBJECTS |= SEQUENCES
_PEERS = ("ort", "openvino")
GROUPS["images"] = IMAGES
SUBJECTS |= IMAGES


def build(subject: Subject, call: str, folder: Path, command: Path, flags: list[str]) -> Path:
    """Return the output folder. One that is there already is kept."""
    if not (folder / "result.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(folder / "inputs.npz", **subject.calls[call])
        words = [command, "tune-model", subject.path, "--inputs=inputs.npz", "--device=cpu"]
        done = subprocess.run(
            [*words, "--json", *flags], cwd=folder, capture_output=True, text=True
        )
        if done.returncode:
            raise SystemExit(done.stderr)
        (folder / "result.json").write_text(done.stdout)
    return folder / "tuned_model"


def builds_for(
    subject: Subject, call: str, folder: Path, options: argparse.Namespace
) -> dict[str, Path]:
    common = [f"--threads={options.threads}"]
    common += [f"--budget={options.budget}"] if options.budget is not None else []
    ranged = [*common, *(f"--dim={name}={size}" for name, size in subject.ranges.items())]
    calls = list(subject.calls)
    folders = {"ours": build(subject, calls[-1], folder / "ours", _COMMAND, ranged)}
    if options.before:
        flags = [*ranged, f"--budget={options.budget or 0}"]
        folders["before"] = build(subject, calls[-1], folder / "before", options.before, flags)
    if subject.ranges and options.static:
        folders["static"] = build(subject, call, folder / str(calls.index(call)), _COMMAND, common)
    return folders


def cuts_of(folder: Path) -> list[str]:
    """An unstable model shares no outputs with its source, so it is checked as the command does."""
    checked = json.loads((folder / "model.json").read_text())["checked"]
    return checked["cuts"] if checked else []


def side_by_side(
    subject: Subject, call: str, folders: dict[str, Path], options: argparse.Namespace
) -> dict[str, Timing]:
    arrays, threads = list(subject.calls[call].values()), options.threads
    rivals = {name: Loaded(folder) for name, folder in folders.items()}
    rivals |= {
        "ort": OnnxRuntime(subject.path, threads),
        "openvino": OpenVino(subject.path, threads),
    }
    timings = {name: Timing(rival) for name, rival in rivals.items()}
    with Source(subject.path) as source:
        reference = source.reference([arrays])
    with Runner(runtime_for(resolve_target("cpu", threads=threads), None)) as runner:
        workload = ModelWorkload([arrays], [Case(call, arrays, (), relative=1e-4)])
        workload = expecting(workload, reference)
        if cuts := cuts_of(folders["ours"]):
            witness = partial(runner.call, Kernel(folders["ours"] / "model.vmfb", WITNESS))
            with Source(subject.path) as source:
                workload = ModelWorkload(
                    [arrays], continued(workload.checks, source, cuts, witness)
                )
        runner.use(workload)
        problem = runner.verify(rivals["ours"])
        if problem and subject.is_sensitive:  # The command allows for that in the same way.
            with Source(subject.path) as source:
                moved = source.probed([list(map(nudged, arrays))], Probe(is_nudged=True))
            (case,) = with_sensitivity(workload.checks, moved)
            print(f"{call}: the reference's rounding allows {case.relative:.1e}", file=sys.stderr)
            runner.use(ModelWorkload([arrays], [case]))
            problem = runner.verify(rivals["ours"])
        if problem:
            raise SystemExit(f"the built model is wrong: {problem}")
        race(runner, list(timings.values()), options.rounds)
    return timings


def measure(name: str, subject: Subject, folder: Path, options: argparse.Namespace) -> list[float]:
    """Print a row for each call, and return the speed-ups over the faster peer."""
    gains = []
    for call in subject.calls:
        folders = builds_for(subject, call, folder, options)
        if not options.rounds:
            continue
        timings = side_by_side(subject, call, folders, options)
        ratios = {key: timings["ours"].speedup_over(timing) for key, timing in timings.items()}
        gains.append(min(ratios[peer].ratio for peer in _PEERS if ratios[peer]))
        cells = [f"{name} {call}".strip()]
        cells += [
            f"{timings[key].seconds * 1e3:.2f}" if ratios[key] else "fails"
            for key in ("ours", *_PEERS)
        ]
        cells.append(f"{gains[-1]:.2f}")
        cells += [
            f"{ratios[key].ratio:.2f}" if ratios.get(key) else "-" for key in ("static", "before")
        ]
        size = sum(file.stat().st_size for file in folders["ours"].iterdir())
        result = json.loads(folders["ours"].with_name("result.json").read_text())
        cells += [f"{size / 2**20:.0f}", f"{result['seconds']:.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
    return gains


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of: {', '.join([*GROUPS, *SUBJECTS])}")
    parser.add_argument("--budget", type=float, help="seconds to search; by default none")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15, help="0 only builds")
    parser.add_argument("--static", action="store_true", help="also race a build for each size")
    parser.add_argument("--before", type=Path, help="another release's dispatch-profiler command")
    parser.add_argument("--models-dir", type=Path, help="keep the exported models here")
    parser.add_argument("--builds-dir", type=Path, help="keep the builds here, and reuse them")
    options, gains = parser.parse_args(), []
    header = ["Model", "Ours (ms)", "ONNX Runtime", "OpenVINO", "× faster peer", "× static"]
    header += ["× before", "Folder (MiB)", "Build (s)"]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for name in (
        each for given in options.models or ["float"] for each in GROUPS.get(given, [given])
    ):
        with tempfile.TemporaryDirectory() as scratch:
            subject = SUBJECTS[name](options.models_dir or Path(scratch))
            folder = Path(options.builds_dir or scratch, f"{name}_{options.threads}").absolute()
            gains += measure(name, subject, folder, options)
    if gains:
        print(f"\nGeometric mean {geometric_mean(gains):.3f}×, lowest {min(gains):.2f}×.")


if __name__ == "__main__":
    main()
