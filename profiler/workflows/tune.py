"""Searching for the best config of each operation."""

from collections.abc import Generator

from ..backends.registry import backend_of
from ..executors.local import Executor, RunOptions
from ..executors.session import Session
from ..generators.filters import Filter
from ..generators.problems import Shapes, problems_for
from ..generators.sweep import Problem, check_fits_memory
from ..search.search import Observer, Search, SearchOptions
from ..search.tuned import Tuned, described


def tune_problems(
    shapes: Shapes,
    selection: Filter,
    executor: Executor,
    run_options: RunOptions,
    options: SearchOptions,
    observer: Observer = lambda progress: None,
) -> Generator[Tuned, None, None]:
    problems = problems_for(shapes, selection.kinds, backend_of(executor.target).default_suite)
    selected = [p for p in problems if selection.accepts_named(p.operation, p.operation.name)]
    if not selected:
        raise selection.nothing_matches([problem.operation.name for problem in problems])
    for problem in selected:
        problem.operation.slice_counts(problem.slices)  # Refuses too many.
        problem.own_configs(executor.target)
        check_fits_memory(problem.operation, executor.runtime.memory_bytes)

    def search(session: Session, problem: Problem) -> Tuned:
        return described(session, Search(session, problem, options, observer).run())

    return executor.each(run_options, search, selected)
