"""Verify every kernel of a compiled folder, then race the best against IREE's default and cuBLAS.

It needs IREE's runtime, numpy, ml_dtypes and psutil, and no compiler. cuBLAS is reached through
PyTorch, and left out where that has no CUDA.
"""

import argparse
import sys
from pathlib import Path
from statistics import geometric_mean

from profiler.measure.evaluation import Rounds
from profiler.measure.trial import Trial

sys.path.append(str(Path(__file__).parents[1]))  # So that a checkout needs no install.

from rivals import CuBlas, torch_has_cuda

from profiler.backends.registry import runtime_for
from profiler.core.errors import ProfilerError
from profiler.core.files import Workspace
from profiler.core.program import Status
from profiler.executors.session import Session, setting_of
from profiler.manifest import Manifest
from profiler.measure.runner import Runner
from profiler.measure.statistics import speedup
from profiler.recipes.config import DEFAULT_CONFIG, Dispatch
from profiler.results.store import Store
from profiler.toolchain.compiler import CompileOptions, Compiler
from profiler.workflows.profile import Profiled, ProfileOptions, Profiler
from profiler.workflows.sources import read_source


def race_winner(
    session: Session, workspace: Workspace, profiled: Profiled, rounds: int, cublas: bool
) -> dict[str, list[float]]:
    """Each rival's seconds for one product, in every round."""
    dispatches = [profiled.measurements[0].dispatch, Dispatch(profiled.operation, DEFAULT_CONFIG)]
    trials = session.build(read_source(workspace, session.target, dispatches))
    repeats = trials[0].program.repeats
    rival = Trial.of("cuBLAS", CuBlas(session.runner.runtime.index, repeats))
    session.race([*trials, rival] if cublas else trials, Rounds(rounds))
    library = rival.timing
    if library.error:
        print(f"cuBLAS failed on {profiled.operation.name}: {library.error}", file=sys.stderr)
    times = {
        "tuned": trials[0].timing.samples,
        "default": trials[-1].timing.samples,
        "cuBLAS": [seconds / repeats for seconds in library.samples],
    }
    return {name: samples for name, samples in times.items() if len(samples) == rounds}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("generated_dir", help="the folder that holds generated/")
    parser.add_argument("--device", help="cuda:N")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    manifest = Manifest.load(options.generated_dir).with_defaults()
    workspace, runtime = (
        Workspace.under(options.generated_dir),
        runtime_for(manifest.target, options.device),
    )
    compiler = Compiler(workspace.cache, manifest.target, CompileOptions())
    cublas = manifest.target.backend == "cuda" and torch_has_cuda()
    print(f"{runtime.device_name}, built for {manifest.target}. Speeds are GFLOP/s.")
    print(
        "IREE accumulates in the result's type. "
        "cuBLAS accumulates f16 and bf16 in f32; TF32 is off.\n"
    )
    print("| Operation | Verified | tuned | default | cuBLAS | vs default | vs cuBLAS | Winner |")
    print("|---|---|---|---|---|---|---|---|")
    ratios: dict[str, list[float]] = {"default": [], "cuBLAS": []}
    failures = []
    with Store(workspace.store) as store, Runner(runtime) as runner:
        run = store.begin_run(setting_of(compiler, runtime, cold=False), "profile")
        session = Session(compiler, runner, store, run)
        profiler = Profiler(workspace, session, ProfileOptions(repetitions=3))
        for profiled in map(profiler.profile, manifest.by_operation().values()):
            operation, measured = profiled.operation, profiled.measurements
            failed = [each for each in measured if each.status != Status.VERIFIED]
            failures += failed
            times = (
                race_winner(session, workspace, profiled, options.rounds, cublas)
                if measured != failed
                else {}
            )
            cells = [operation.name, f"{len(measured) - len(failed)} of {len(measured)}"]
            for name in ("tuned", *ratios):
                middle = sorted(times[name])[options.rounds // 2] if name in times else None
                cells.append(f"{operation.gflops(middle):.1f}" if middle else "-")
            for name, values in ratios.items():
                is_known = {"tuned", name} <= set(times)
                values += [speedup(times["tuned"], times[name]).ratio] if is_known else []
                cells.append(f"{values[-1]:.2f}" if is_known else "-")
            print(f"| {' | '.join(cells)} | {measured[0].dispatch.config.label} |", flush=True)
    for name, label in (("default", "IREE's default"), ("cuBLAS", "cuBLAS")):
        mean = f"{geometric_mean(ratios[name]):.2f}× {label}" if ratios[name] else f"no {label}"
        print(f"\nGeometric mean: {mean}", end="")
    print()
    for each in failures:
        print(f"{each.status}: {each.dispatch.name}: {each.reason}")
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ProfilerError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
