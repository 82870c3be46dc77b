"""Verify every kernel of a compiled folder, then race the best against IREE's default and cuBLAS.

It needs the wheels that gpu_bundle.py lists, and no compiler. cuBLAS is reached through PyTorch,
and left out where that has no CUDA.
"""

import argparse
import os
import re
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from profiler.backends.registry import runtime_for
from profiler.core.errors import ProfilerError
from profiler.core.files import Workspace
from profiler.core.program import Status
from profiler.core.target import Runtime
from profiler.executors.session import default_among
from profiler.manifest import Manifest
from profiler.measure.evaluation import Evaluator, Rounds
from profiler.measure.runner import Runner
from profiler.measure.trial import Trial
from profiler.measure.verify import OperationWorkload
from profiler.operations.base import Operation
from profiler.operations.product import Product
from profiler.recipes.config import Dispatch
from profiler.search.final import library_rivals
from profiler.toolchain.compiler import CompileOptions, Compiler
from profiler.workflows.sources import read_source

Trials = list[Trial[Dispatch]]
_CONTENDER_SLOWDOWN = 1.5
_SLOW_DEFAULT_ROUNDS = 3


def verify(compiler: Compiler, runtime: Runtime, trials: Trials) -> None:
    """Each operation has a worker of its own, since references and PTX take the host's time."""
    with Runner(runtime) as runner:
        runner.use(OperationWorkload(trials[0].label.operation))
        Evaluator(compiler, runner).verify(trials)


def pick_winner(evaluator: Evaluator, trials: Trials) -> Trial[Dispatch] | None:
    for trial in trials:
        evaluator.calibrate(trial)
    running = [trial for trial in trials if trial.is_running]
    fastest = min((trial.timing.launch_seconds for trial in running), default=0)
    close = [t for t in running if t.timing.launch_seconds <= _CONTENDER_SLOWDOWN * fastest]
    evaluator.race(close, Rounds(3))
    return min((t for t in close if t.is_running), key=lambda t: t.timing.seconds, default=None)


def race_winner(
    evaluator: Evaluator, winner: Trial[Dispatch], trials: Trials, rounds: int
) -> dict[str, Trial]:
    """A fresh race, since the samples that picked the winner flatter it."""
    rivals: dict[str, Trial] = {"tuned": winner.reset()}
    for library in library_rivals(evaluator, winner.label.operation):
        rivals["cuBLAS"] = library
    if default := default_among(trials):
        rivals["default"] = default.reset()
    # IREE's default can take seconds a sample.
    first_rounds = min(rounds, _SLOW_DEFAULT_ROUNDS)
    evaluator.race(rivals.values(), Rounds(first_rounds))
    quick = [trial for trial in rivals.values() if trial.timing.warms_up]
    evaluator.race(quick, Rounds(rounds - first_rounds))
    for name, trial in rivals.items():
        if trial.timing.error:
            print(f"{name} failed on {winner.label.name}: {trial.reason}", file=sys.stderr)
    return {name: trial for name, trial in rivals.items() if trial.is_running}


def class_of(operation: Operation) -> str:
    """The aims differ between these."""
    if isinstance(operation, Product) and operation.input_type in ("f16", "bf16"):
        if operation.m <= 16 and operation.bytes > 10**7:
            return "a few rows"
        if operation.flops > 10**10:
            return "large f16 and bf16 shapes"
    return "other operations"


def is_expected_to_run(trial: Trial[Dispatch]) -> bool:
    """IREE's default does not compile for every type."""
    return not trial.label.config.is_stock or trial.status != Status.COMPILE_FAILED


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("generated_dir", help="the folder that holds generated/")
    parser.add_argument("--device", help="cuda:N")
    parser.add_argument("--rounds", type=int, default=11, help="0 only verifies")
    parser.add_argument("--seconds", type=float, default=420, help="time no operation after this")
    parser.add_argument("--only", default="", help="take the dispatches that this pattern finds")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="workers that verify")
    parser.add_argument("--output", type=Path, help="also write the table here, as it comes")
    return parser.parse_args()


def append_line(path: Path | None, line: str) -> None:
    if path:
        with path.open("a") as file:
            print(line, file=file)


def main() -> int:
    options = parse_options()
    deadline = time.monotonic() + options.seconds
    configs_file = options.output and options.output.with_suffix(".csv")

    def say(line: str) -> None:
        print(line, flush=True)
        append_line(options.output, line)

    manifest = Manifest.load(options.generated_dir).with_defaults()
    workspace = Workspace.under(options.generated_dir)
    runtime = runtime_for(manifest.target, options.device)
    compiler = Compiler(workspace.cache, manifest.target, CompileOptions())
    evaluator = Evaluator(compiler, Runner(runtime))
    operations: dict[Operation, Trials] = {}
    for operation, dispatches in manifest.by_operation().items():
        if chosen := [each for each in dispatches if re.search(options.only, each.name)]:
            built = evaluator.build(read_source(workspace, manifest.target, chosen))
            operations[operation] = list(filter(is_expected_to_run, built))
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(partial(verify, compiler, runtime), filter(None, operations.values())))

    say(f"{runtime.device_name}, built for {manifest.target}. Times are in microseconds.\n")
    say("| Operation | Verified | tuned | default | cuBLAS | vs default | vs cuBLAS | Winner |")
    say("|---|---|---|---|---|---|---|---|")
    append_line(configs_file, "operation,config,microseconds")
    ratios: dict[tuple[str, str], list[float]] = defaultdict(list)
    with evaluator.runner:
        for operation, trials in operations.items():
            evaluator.runner.use(OperationWorkload(operation))
            is_timed = options.rounds and time.monotonic() < deadline
            winner = pick_winner(evaluator, trials) if is_timed else None
            rivals = race_winner(evaluator, winner, trials, options.rounds) if winner else {}
            cells = [operation.name, f"{sum(t.is_running for t in trials)} of {len(trials)}"]
            for name in ("tuned", "default", "cuBLAS"):
                cells.append(f"{rivals[name].timing.seconds * 1e6:.1f}" if name in rivals else "-")
            for name in ("default", "cuBLAS"):
                gain = rivals["tuned"].speedup_over(rivals.get(name)) if "tuned" in rivals else None
                if gain:
                    ratios[class_of(operation), name].append(gain.ratio)
                cells.append(f"{gain.ratio:.2f}" if gain else "-")
            say(f"| {' | '.join(cells)} | {winner.label.config.label if winner else '-'} |")
            for trial in (each for each in trials if each.timing.call_seconds):
                timing = trial.timing
                seconds = timing.seconds if timing.samples else timing.launch_seconds
                label = trial.label.config.label
                append_line(configs_file, f"{operation.name},{label},{seconds * 1e6:.2f}")
    for (group, name), values in ratios.items():
        say(f"\nGeometric mean of {group}: {geometric_mean(values):.2f}× {name}")
    failures = [trial for trials in operations.values() for trial in trials if not trial.is_running]
    for each in failures:
        say(f"{each.status}: {each.label.name}: {each.reason}")
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ProfilerError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
