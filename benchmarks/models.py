"""Tuned models against ONNX Runtime and OpenVINO.

Each model is tuned by the command, with an empty store. What that wrote is then checked against
ONNX Runtime, and raced against both peers in the same interleaved rounds.

Needs: pip install openvino onnxscript transformers safetensors
       pip uninstall openvino-telemetry
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from rivals import OnnxRuntime, OpenVino
from subjects import GROUPS, SUBJECTS, Subject

from profiler.backends.registry import resolve_target, runtime_for
from profiler.measure.kernel import Kernel
from profiler.measure.runner import Runner
from profiler.measure.timer import race
from profiler.measure.timing import Timing
from profiler.models.checking.references import expecting
from profiler.models.samples import ModelWorkload
from profiler.models.sources import Source
from profiler.operations.cases import Case


def tune(
    subject: Subject, folder: Path, options: argparse.Namespace, call: str, ranges: dict
) -> dict:
    folder.mkdir()
    np.savez(folder / "inputs.npz", **subject.calls[call])
    command = [Path(sys.executable).with_name("dispatch-profiler"), "tune-model", subject.path]
    command += [f"--dim={name}={size}" for name, size in ranges.items()]
    command += [f"--threads={options.threads}", f"--budget={options.budget}", "--inputs=inputs.npz"]
    done = subprocess.run(
        [*command, "--device=cpu", "--json"], cwd=folder, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout)


def side_by_side(
    subject: Subject, call: str, modules: dict[str, Path], options: argparse.Namespace
) -> dict[str, Timing]:
    arrays, threads = list(subject.calls[call].values()), options.threads
    rivals = {name: Kernel(path, "main") for name, path in modules.items()}
    rivals |= {
        "ort": OnnxRuntime(subject.path, threads),
        "openvino": OpenVino(subject.path, threads),
    }
    timings = {name: Timing(rival) for name, rival in rivals.items()}
    with Source(subject.path) as source:
        reference = source.reference([arrays])
    with Runner(runtime_for(resolve_target("cpu", threads=threads), None)) as runner:
        runner.use(
            expecting(ModelWorkload([arrays], [Case(call, arrays, (), relative=1e-4)]), reference)
        )
        if problem := runner.verify(rivals["tuned"]):
            raise SystemExit(f"the tuned model is wrong: {problem}")
        race(runner, list(timings.values()), options.rounds)
    return timings


def measure(name: str, subject: Subject, folder: Path, options: argparse.Namespace) -> list[float]:
    """Prints a row for each call, and returns the speed-ups over the faster peer."""
    result, gains = (
        tune(subject, folder / "tuned", options, list(subject.calls)[-1], subject.ranges),
        [],
    )
    module = folder / "tuned/tuned_model/model.vmfb"
    named = sum(each["share"] for each in result["profile"]["dispatches"] if each["operation"])
    for place, call in enumerate(subject.calls):
        modules = {"tuned": module}
        if subject.ranges and options.static_budget is not None:
            own = argparse.Namespace(threads=options.threads, budget=options.static_budget)
            tune(subject, folder / str(place), own, call, {})
            modules["static"] = folder / str(place) / "tuned_model/model.vmfb"
        timings = side_by_side(subject, call, modules, options)
        ratios = {key: timings["tuned"].speedup_over(timing) for key, timing in timings.items()}
        gains.append(min(ratios[peer].ratio for peer in ("ort", "openvino") if ratios[peer]))
        cells = [f"{name} {call}".strip()]
        cells += [
            f"{timings[k].seconds * 1e3:.2f}" if ratios[k] else "fails"
            for k in ("tuned", "ort", "openvino")
        ]
        cells += [
            f"{gains[-1]:.2f}",
            f"{ratios['static'].ratio:.2f}" if "static" in ratios else "-",
        ]
        cells += [
            f"{named:.0%}",
            f"{module.stat().st_size / 2**20:.0f}",
            f"{result['seconds']:.0f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    return gains


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of: {', '.join([*GROUPS, *SUBJECTS])}")
    parser.add_argument("--budget", type=float, default=120)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--static-budget", type=float, help="also tune a static build for each size"
    )
    parser.add_argument("--models-dir", type=Path, help="keep the exported models here")
    options, gains = parser.parse_args(), []
    header = ["Model", "Tuned (ms)", "ONNX Runtime", "OpenVINO", "× faster peer", "× static"]
    header += ["Named", "Module (MiB)", "Tuning (s)"]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for name in (
        each for given in options.models or ["float"] for each in GROUPS.get(given, [given])
    ):
        with tempfile.TemporaryDirectory() as folder:
            subject = SUBJECTS[name](options.models_dir or Path(folder))
            gains += measure(name, subject, Path(folder), options)
    print(f"\nGeometric mean {geometric_mean(gains):.3f}×, lowest {min(gains):.2f}×.")


if __name__ == "__main__":
    main()
