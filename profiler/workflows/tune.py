"""Searching for the best config of each operation."""

from collections.abc import Generator, Sequence
from dataclasses import replace

from ..backends.registry import backend_of
from ..core.sizes import highest, lowest
from ..executors.local import Executor, RunOptions
from ..executors.session import Session
from ..generators.configs import candidates
from ..generators.filters import Filter
from ..generators.problems import Shapes, problems_for
from ..generators.sweep import Problem, check_fits_memory
from ..operations.base import Operation
from ..recipes.config import DEFAULT_CONFIG, Config, Dispatch
from ..recipes.programs import program_for
from ..results.store import Store
from ..results.winners import best_entry, exportable
from ..search.result import TuneResult
from ..search.search import Observer, Search, SearchOptions
from ..search.tuned import Tuned, described


def tune_problems(
    shapes: Shapes,
    selection: Filter,
    executor: Executor,
    run_options: RunOptions,
    options: SearchOptions,
    observer: Observer = lambda progress: None,
    typical: Sequence[int] = (),
) -> Generator[Tuned, None, None]:
    problems = problems_for(shapes, selection.kinds, backend_of(executor.target).default_suite)
    selected = [p for p in problems if selection.accepts_named(p.operation, p.operation.name)]
    if not selected:
        raise selection.nothing_matches([problem.operation.name for problem in problems])
    for problem in selected:
        problem.operation.slice_counts(problem.slices)  # Refuses too many.
        problem.own_configs(executor.target)
    if not options.budget:
        return (_unmeasured(problem, executor, run_options) for problem in selected)
    for problem in selected:
        check_fits_memory(problem.operation, executor.runtime.memory_bytes)

    options = replace(
        options, typical={p.operation: _typical(p.operation, typical) for p in selected}
    )

    def search(session: Session, problem: Problem) -> Tuned:
        return described(session, Search(session, problem, options, observer).run())

    return executor.each(run_options, search, selected)


def _typical(operation: Operation, sizes: Sequence[int]) -> list[dict[str, int]]:
    """Give every range of the operation each of these sizes in turn, clamped to its ends."""
    return [
        {name: min(max(size, lowest(own)), highest(own)) for name, own in operation.ranges}
        for size in sizes
        if operation.ranges
    ]


def _unmeasured(problem: Problem, executor: Executor, run_options: RunOptions) -> Tuned:
    """Return the stored winner, or else the cost model's config."""
    operation, target, entry = problem.operation, executor.target, None
    if executor.workspace.store.is_file():
        with Store(executor.workspace.store) as store:
            setting = executor.setting_for_lookup(run_options)
            entry = best_entry(store, exportable(store.records(setting.key, operation)))
    guesses = (each.config for each in candidates(operation, target, problem.slices))
    config = Config.from_dict(entry.config) if entry else next(guesses, DEFAULT_CONFIG)
    program = program_for(Dispatch(operation, config), target, "main")
    result = TuneResult(
        *(operation, target, 0, 0, 0, bool(entry), config, entry.runtime_ms if entry else None),
        mlir=entry.mlir if entry else program.mlir,
        compile_flags=tuple(entry.compile_flags) if entry else program.flags,
        _cache=executor.compiler.cache.folder,
        _bin_dir=executor.compiler.options.bin_dir,
    )
    return Tuned(result, [], entry)
