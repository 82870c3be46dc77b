"""A finished search, in the forms that are printed and exported."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from ..core.program import Status
from ..executors.session import Session
from ..measure.measurement import Measurement, WorkloadResult
from ..results.store import Phase
from ..results.tuned_json import TunedEntry
from ..results.winners import entry, exportable
from .result import TuneResult


@dataclass(frozen=True)
class Tuned:
    result: TuneResult
    finalists: list[Measurement]
    """The winner comes first."""
    entry: TunedEntry | None
    problem: str = ""
    """If no config works, this is the most common reason."""

    def named(self) -> WorkloadResult:
        """Name the result for the operation, not the config, since another run may pick another."""
        result, operation = self.result, self.result.operation
        if result.config and not self.finalists:
            notes = {"operation": operation.name, "config": result.config.to_dict()}
            return WorkloadResult(operation.kind, operation.name, Status.UNVERIFIED, notes=notes)
        if not self.finalists:
            reason = f"no config works: {self.problem}"
            return WorkloadResult(operation.kind, operation.name, Status.RUN_FAILED, reason)
        winner = self.finalists[0].named(operation.name)
        names = ("trials", "seconds", "from_store", "is_conclusive")
        search = {name: getattr(result, name) for name in names}
        return replace(winner, notes={**winner.notes, **_comparisons(result), "search": search})


def described(session: Session, result: TuneResult) -> Tuned:
    records = session.store.records(session.run.setting, result.operation)
    final = [r for r in records if r.run == result._run and r.phase != Phase.SEARCH]
    if not final:
        reasons = Counter(record.measurement.reason for record in records)
        return Tuned(result, [], None, max(reasons, key=reasons.__getitem__, default=""))
    # A run may have raced the operation before; the latest record of each config counts.
    final = list({record.measurement.dispatch: record for record in final}.values())
    final.sort(key=lambda record: record.measurement.dispatch.config != result.config)
    own = entry(session.store, final[0], exportable(records)).model_copy(
        update=_comparisons(result)
    )
    return Tuned(result, [record.measurement for record in final], own)


def _comparisons(result: TuneResult) -> dict[str, Any]:
    default, stock = result.speedup_vs_default, result.speedup_vs_stock
    return {
        "speedup_vs_default_interval": default and [default.low, default.high],
        "speedup_vs_stock": stock and stock.ratio,
        "speedup_vs_stock_interval": stock and [stock.low, stock.high],
        "numpy_ms": result.numpy_ms,
    }
