"""Verifying and timing the dispatches of a Manifest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.config import DEFAULT_CONFIG, Dispatch
from ..core.files import Workspace
from ..core.measurement import Measurement, Status
from ..core.operation import Operation
from ..measure.kernel import Numpy
from ..measure.reference import OperationWorkload
from ..measure.timer import Lane
from ..tuning.entrant import Entrant
from ..tuning.export import best_of, entry
from ..tuning.laboratory import Laboratory
from ..tuning.store import Phase, Record
from .sources import read_source

_FINALISTS = 3


@dataclass(frozen=True)
class ProfileOptions:
    verify: bool = True
    time: bool = True
    repetitions: int = 7
    launches: int | None = None


@dataclass(frozen=True)
class Profiled:
    operation: Operation
    records: list[Record]
    """One for each dispatch, the fastest first and failures last."""
    entry: dict[str, Any] | None
    """Its part of the tuned JSON."""

    @property
    def measurements(self) -> list[Measurement]:
        return [record.measurement for record in self.records]

    @property
    def failed(self) -> bool:
        """A config that IREE refuses is only reported, as long as another works."""
        statuses = {measurement.status for measurement in self.measurements}
        misbehaved = statuses & {Status.WRONG, Status.RUN_FAILED}
        return bool(misbehaved) or all(status.failed for status in statuses)


@dataclass
class Profiler:
    workspace: Workspace
    laboratory: Laboratory
    options: ProfileOptions
    advance: Callable[[float], None] = lambda dispatches: None

    def profile(self, dispatches: Sequence[Dispatch]) -> Profiled:
        """Those of one operation."""
        laboratory, operation = self.laboratory, dispatches[0].operation
        laboratory.runner.use(OperationWorkload(operation))
        entrants = laboratory.enter(read_source(self.workspace, laboratory.target, dispatches))
        with laboratory.quiet():
            records = self._measure(entrants)
        records.sort(key=lambda r: (r.measurement.status.failed, r.measurement.seconds or 0))
        winner = best_of(records)
        return Profiled(
            operation, records, entry(laboratory.store, winner, records) if winner else None
        )

    def _measure(self, entrants: list[Entrant]) -> list[Record]:
        options = self.options
        records: dict[Dispatch, Record] = {}
        timing_share = 0.7 * options.time
        for entrant in entrants:
            entrant.lane.launches = options.launches or 0
            if options.verify:
                entrant.verify(self.laboratory.runner)
            if not entrant.is_running or not options.time:
                records |= self._save(Phase.SWEEP, [entrant])
            self.advance(1 - timing_share)
        if options.time:
            running = [entrant for entrant in entrants if entrant.is_running]
            step = timing_share * len(entrants) / options.repetitions
            self.laboratory.race(
                running,
                options.repetitions,
                with_yardstick=True,
                on_round=lambda: self.advance(step),
            )
            records |= self._save(Phase.SWEEP, running)
            records |= self._save(Phase.FINAL, *self._final(running))
        return list(records.values())

    def _final(self, entrants: Sequence[Entrant]) -> tuple[list[Entrant], Lane | None]:
        """Race the best afresh, since the samples that picked them flatter them."""
        ranked = sorted((e for e in entrants if e.is_running), key=lambda e: e.lane.seconds)
        count = _FINALISTS
        while True:
            defaults = [e for e in ranked[count:] if e.dispatch.config == DEFAULT_CONFIG]
            others = [entrant for entrant in ranked[count:] if entrant not in defaults]
            finalists = [entrant.afresh() for entrant in ranked[:count] + defaults]
            numpy = [Lane(Numpy())] if finalists and self.laboratory.target.backend == "cpu" else []
            self.laboratory.race(
                finalists, self.options.repetitions, beside=numpy, with_yardstick=True
            )
            best = min((e.lane.seconds for e in finalists if e.is_running), default=float("inf"))
            # If the machine slowed down, an older time would top the table: that one runs too.
            if not others or best <= others[0].lane.seconds:
                return finalists, next(iter(numpy), None)
            count += sum(entrant.lane.seconds < best for entrant in others)

    def _save(
        self, phase: Phase, entrants: Sequence[Entrant], numpy: Lane | None = None
    ) -> dict[Dispatch, Record]:
        timed = [entrant for entrant in entrants if entrant.is_running and phase == Phase.FINAL]
        winner = min(timed, key=lambda entrant: entrant.lane.seconds, default=None)
        records = self.laboratory.save(phase, entrants, winner, numpy)
        return {record.measurement.dispatch: record for record in records}
