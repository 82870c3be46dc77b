"""Searching for the best config of each operation."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..backends.registry import backend_of
from ..core.files import Workspace
from ..core.filters import Filter
from ..core.measurement import Measurement
from ..core.target import Runtime, Target
from ..generators.problems import Shapes, problems_for
from ..generators.sweep import Problem, check_problem
from ..toolchain.compiler import Compiler
from ..tuning.export import entry, exportable
from ..tuning.laboratory import Laboratory, open_laboratory
from ..tuning.result import TuneResult
from ..tuning.search import Observer, Search, SearchOptions
from ..tuning.store import Phase


@dataclass(frozen=True)
class Tuned:
    result: TuneResult
    finalists: list[Measurement]
    """The winner first."""
    entry: dict[str, Any] | None
    """Its part of the tuned JSON."""


def select_problems(shapes: Shapes, target: Target, selection: Filter) -> list[Problem]:
    problems = problems_for(shapes, selection.kinds, backend_of(target).default_suite)
    selected = [p for p in problems if selection.accepts_named(p.operation, p.operation.name)]
    if not selected:
        raise selection.nothing_matches([problem.operation.name for problem in problems])
    for problem in selected:
        check_problem(problem)
    return selected


def tune_problems(
    problems: Sequence[Problem],
    workspace: Workspace,
    compiler: Compiler,
    options: SearchOptions,
    *,
    runtime: Runtime,
    cold: bool,
    tags: Mapping[str, str] | None = None,
    observer: Observer = lambda progress: None,
) -> Generator[Tuned, None, None]:
    with open_laboratory(workspace, compiler, runtime, "tune", cold=cold, tags=tags) as laboratory:
        for problem in problems:
            yield described(laboratory, Search(laboratory, problem, options, observer).run())


def described(laboratory: Laboratory, result: TuneResult) -> Tuned:
    store = laboratory.store
    records = exportable(store.records(laboratory.run.setting, result.operation))
    final = [r for r in records if r.run == result._run and r.phase != Phase.SEARCH]
    final.sort(key=lambda record: record.phase != Phase.WINNER)
    tuned_entry = entry(store, final[0], records) | _comparisons(result) if final else None
    return Tuned(result, [record.measurement for record in final], tuned_entry)


def _comparisons(result: TuneResult) -> dict[str, Any]:
    default, stock = result.speedup_vs_default, result.speedup_vs_stock
    return {
        "speedup_vs_default_interval": default and [default.low, default.high],
        "speedup_vs_stock": stock and stock.ratio,
        "speedup_vs_stock_interval": stock and [stock.low, stock.high],
        "numpy_ms": result.numpy_ms,
    }
