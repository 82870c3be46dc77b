"""Record exhaustive sweeps, or replay them to see how soon each strategy finds the best.

`record` times every config of an operation against one anchor, which cancels the machine's drift.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

from profiler import Config, Dispatch, Operation, Target
from profiler.backends.registry import resolve_target, runtime_for
from profiler.generators.configs import candidates
from profiler.measure.evaluation import Evaluator
from profiler.measure.runner import Runner
from profiler.measure.timer import race
from profiler.measure.verify import OperationWorkload
from profiler.recipes.programs import program_for
from profiler.search.strategies import STRATEGIES
from profiler.toolchain.compiler import CompileOptions, Compiler

SWEEPS = Path(__file__).parent / "sweeps"
TRIALS, BATCH, SEEDS = 40, 10, range(21)


def record(operation: Operation) -> None:
    target = resolve_target("cpu")
    dispatches = [Dispatch(operation, found.config) for found in candidates(operation, target)]
    with tempfile.TemporaryDirectory() as folder, Runner(runtime_for(target, None)) as runner:
        compiler = Compiler(Path(folder), target, CompileOptions())
        trials = Evaluator(compiler, runner).build({d: program_for(d, target) for d in dispatches})
        runner.use(OperationWorkload(operation))
        ratios: dict[Config, list[float]] = {e.label.config: [] for e in trials}
        # Everything gets a few rounds, and whatever might be the best gets many more.
        for within, rounds in ((None, 3), (1.15, 4), (1.04, 12)):
            scores = {config: median(values) for config, values in ratios.items() if values}
            field = [
                trial
                for trial in trials
                if trial.is_running
                and (not within or scores[trial.label.config] <= within * min(scores.values()))
            ]
            for start in range(0, len(field), 8):
                anchor = trials[0].timing.reset()
                timings = {e.label.config: e.timing.reset() for e in field[start : start + 8]}
                race(runner, [anchor, *timings.values()], rounds)
                for config, timing in timings.items():
                    ratios[config] += [
                        a / b for a, b in zip(timing.samples, anchor.samples, strict=True)
                    ]
    times = {config.label: round(median(v), 4) if v else None for config, v in ratios.items()}
    sweep = {"operation": operation.name, "target": target.to_dict(), "relative_times": times}
    SWEEPS.mkdir(exist_ok=True)
    (SWEEPS / f"{operation.name}.json").write_text(json.dumps(sweep, indent=0) + "\n")


def replay(path: Path, strategy_name: str, seed: int) -> list[float]:
    """After each trial, how far the best so far is from the sweep's best."""
    sweep = json.loads(path.read_text())
    times = sweep["relative_times"]
    found = candidates(Operation.parse(sweep["operation"]), Target.from_dict(sweep["target"]))
    strategy = STRATEGIES[strategy_name]([c for c in found if c.config.label in times], [], seed)
    best, best_so_far, gaps = min(filter(None, times.values())), float("inf"), []
    while len(gaps) < TRIALS and (configs := strategy.propose(BATCH)):
        for config in configs:
            strategy.tell(config, times[config.label])
            best_so_far = min(best_so_far, times[config.label] or best_so_far)
            gaps.append(best_so_far / best - 1)
    return gaps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", nargs="+", default=[], metavar="OPERATION")
    for name in parser.parse_args().record:
        record(Operation.parse(name))
    print(f"Medians of {len(SEEDS)} seeds.\n")
    print("| Operation | Configs | Strategy | Trials to 3% | Gap after 10 | Gap after 40 |")
    print("|---|---|---|---|---|---|")
    for path in sorted(SWEEPS.glob("*.json")):
        size = len(json.loads(path.read_text())["relative_times"])
        for name in ("default", "random"):
            runs = [replay(path, name, seed) for seed in SEEDS]
            needed = median(1 + sum(gap > 0.03 for gap in gaps) for gaps in runs)
            early, late = (median(gaps[index] for gaps in runs) for index in (9, -1))
            reached = f"{needed:g}" if needed <= TRIALS else f"over {TRIALS}"
            print(f"| {path.stem} | {size} | {name} | {reached} | {early:.1%} | {late:.1%} |")


if __name__ == "__main__":
    main()
