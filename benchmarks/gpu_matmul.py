"""Verify every kernel of a compiled folder, then race the best against IREE's default and cuBLAS.

It needs the wheels that gpu_bundle.py lists, and no compiler. cuBLAS is reached through PyTorch,
and left out where that has no CUDA.
"""

import argparse
import sys
import time
from pathlib import Path
from statistics import geometric_mean

from profiler.backends.registry import runtime_for
from profiler.core.errors import ProfilerError
from profiler.core.files import Workspace
from profiler.core.program import Status
from profiler.executors.session import Session, setting_of
from profiler.manifest import Manifest
from profiler.measure.evaluation import Rounds
from profiler.measure.runner import Runner
from profiler.measure.statistics import speedup
from profiler.operations.base import Operation
from profiler.operations.product import Product
from profiler.recipes.config import DEFAULT_CONFIG, Dispatch
from profiler.results.store import Store
from profiler.search.final import library_rivals
from profiler.toolchain.compiler import CompileOptions, Compiler
from profiler.workflows.profile import Profiled, ProfileOptions, Profiler
from profiler.workflows.sources import read_source


def race_winner(
    session: Session, workspace: Workspace, profiled: Profiled, rounds: int
) -> dict[str, list[float]]:
    """Each rival's seconds for one product, in every round."""
    dispatches = [profiled.measurements[0].dispatch, Dispatch(profiled.operation, DEFAULT_CONFIG)]
    trials = session.build(read_source(workspace, session.target, dispatches))
    libraries = [
        each for each in library_rivals(session, profiled.operation) if each.label == "cublas"
    ]
    session.race([*trials, *libraries], Rounds(rounds))
    times = {"tuned": trials[0].timing.samples, "default": trials[-1].timing.samples}
    for library in libraries:
        times["cuBLAS"] = library.timing.samples
        if library.timing.error:
            print(
                f"cuBLAS failed on {profiled.operation.name}: {library.timing.error}",
                file=sys.stderr,
            )
    return {name: samples for name, samples in times.items() if len(samples) == rounds}


def class_of(operation: Operation) -> str:
    """The aims differ between these."""
    if isinstance(operation, Product) and operation.input_type in ("f16", "bf16"):
        if operation.m <= 16 and operation.bytes > 10**7:
            return "a few rows"
        if operation.flops > 10**10:
            return "large f16 and bf16 shapes"
    return "other operations"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("generated_dir", help="the folder that holds generated/")
    parser.add_argument("--device", help="cuda:N")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=420, help="start no operation after this")
    parser.add_argument("--only", default="", help="take the operations whose names hold this")
    parser.add_argument("--output", type=Path, help="also write each line here as it comes")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds

    def say(line: str) -> None:
        print(line, flush=True)
        if options.output:
            with options.output.open("a") as file:
                print(line, file=file)

    manifest = Manifest.load(options.generated_dir).with_defaults()
    workspace, runtime = (
        Workspace.under(options.generated_dir),
        runtime_for(manifest.target, options.device),
    )
    compiler = Compiler(workspace.cache, manifest.target, CompileOptions())
    say(f"{runtime.device_name}, built for {manifest.target}. Speeds are GFLOP/s.\n")
    say("| Operation | Verified | tuned | default | cuBLAS | vs default | vs cuBLAS | Winner |")
    say("|---|---|---|---|---|---|---|---|")
    ratios: dict[tuple[str, str], list[float]] = {}
    failures = []
    with Store(workspace.store) as store, Runner(runtime) as runner:
        run = store.begin_run(setting_of(compiler, runtime, cold=False), "profile")
        session = Session(compiler, runner, store, run)
        profiler = Profiler(workspace, session, ProfileOptions(repetitions=3))
        for operation, dispatches in manifest.by_operation().items():
            if options.only not in operation.name or time.monotonic() > deadline:
                say(f"| {operation.name} | not run | | | | | | |")
                continue
            profiled = profiler.profile(dispatches)
            # IREE's default does not compile for every type.
            measured = [
                m
                for m in profiled.measurements
                if not m.dispatch.config.is_stock or m.status != Status.COMPILE_FAILED
            ]
            failed = [each for each in measured if each.status != Status.VERIFIED]
            failures += failed
            for each in failed:
                print(f"{each.status}: {each.dispatch.name}: {each.reason}", flush=True)
            times = (
                race_winner(session, workspace, profiled, options.rounds)
                if measured != failed
                else {}
            )
            cells = [operation.name, f"{len(measured) - len(failed)} of {len(measured)}"]
            for name in ("tuned", "default", "cuBLAS"):
                middle = sorted(times[name])[options.rounds // 2] if name in times else None
                cells.append(f"{operation.gflops(middle):.1f}" if middle else "-")
            for name in ("default", "cuBLAS"):
                values = ratios.setdefault((class_of(operation), name), [])
                is_known = {"tuned", name} <= set(times)
                values += [speedup(times["tuned"], times[name]).ratio] if is_known else []
                cells.append(f"{values[-1]:.2f}" if is_known else "-")
            say(f"| {' | '.join(cells)} | {measured[0].dispatch.config.label} |")
    for (group, name), values in ratios.items():
        mean = f"{geometric_mean(values):.2f}× {name}" if values else f"no {name}"
        say(f"\nGeometric mean of {group}: {mean}")
    for each in failures:
        say(f"{each.status}: {each.dispatch.name}: {each.reason}")
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ProfilerError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
