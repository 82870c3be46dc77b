"""Searching for the best config of each operation."""

from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

from ..backends.registry import backend_of
from ..core.filters import Filter
from ..core.measurement import Measurement, Status, WorkloadResult
from ..generators.problems import Shapes, problems_for
from ..generators.sweep import Problem, check_problem
from ..tuning.export import entry, exportable
from ..tuning.facility import Facility, Visit
from ..tuning.laboratory import Laboratory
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

    def named(self) -> WorkloadResult:
        """The winner under the operation's name, since another run may have another winner."""
        result, operation = self.result, self.result.operation
        if not self.finalists:
            return WorkloadResult(
                operation.kind, operation.name, Status.RUN_FAILED, "no config works"
            )
        winner = self.finalists[0].named(operation.name)
        search = {name: getattr(result, name) for name in ("trials", "seconds", "from_store")}
        return replace(winner, notes={**winner.notes, **_comparisons(result), "search": search})


def tune_problems(
    shapes: Shapes,
    selection: Filter,
    facility: Facility,
    visit: Visit,
    options: SearchOptions,
    observer: Observer = lambda progress: None,
) -> Generator[Tuned, None, None]:
    problems = problems_for(shapes, selection.kinds, backend_of(facility.target).default_suite)
    selected = [p for p in problems if selection.accepts_named(p.operation, p.operation.name)]
    if not selected:
        raise selection.nothing_matches([problem.operation.name for problem in problems])
    for problem in selected:
        check_problem(problem, facility.runtime.memory_bytes)

    def search(laboratory: Laboratory, problem: Problem) -> Tuned:
        return described(laboratory, Search(laboratory, problem, options, observer).run())

    return facility.each(visit, search, selected)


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
