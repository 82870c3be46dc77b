"""The best dispatch of each operation in the store, with the IR and flags that were timed."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..core.program import Status
from .store import Phase, Record, Store
from .tuned_json import TunedConfig, TunedEntry


def best_of(records: Sequence[Record]) -> Record | None:
    """Pick the fastest record from a list that has the oldest first.

    An unverified record wins only if none is verified.
    """
    latest: dict[str, Record] = {}
    wrong = set()
    for record in records:
        status = record.measurement.status
        if status == Status.WRONG:
            wrong.add(record.program)
        elif record.measurement.samples and not status.failed:
            known = latest.get(record.program)
            if known is None or _standing(record) >= _standing(known):
                latest[record.program] = record
    sound = [record for key, record in latest.items() if key not in wrong]
    top = max(map(_standing, sound), default=None)
    runs = defaultdict(list)
    for record in sound:
        if _standing(record) == top:
            runs[record.run].append(record)
    # Times compare within a run. Between runs the machine drifts, so speed-ups do, if all have one.
    leaders = [min(run, key=_place_in_run) for run in runs.values()]
    if all(record.measurement.speedup for record in leaders):
        return max(leaders, key=lambda record: record.measurement.speedup or 0, default=None)
    return min(leaders, key=lambda record: record.measurement.seconds or 0)


def _standing(record: Record) -> tuple[bool, bool]:
    """Verified beats unverified, and a race's time beats the few samples of a search's trial."""
    return record.measurement.status == Status.VERIFIED, record.phase != Phase.SEARCH


def _place_in_run(record: Record) -> tuple[bool, bool, float]:
    seconds = record.notes.get("score") or record.measurement.seconds or 0
    return record.phase != Phase.WINNER, record.phase != Phase.FINAL, seconds


def entry(store: Store, winner: Record, records: Sequence[Record]) -> TunedEntry:
    forms = defaultdict(list)
    for record in records:
        forms[record.measurement.dispatch.config.form].append(record)
    forms.pop(winner.measurement.dispatch.config.form, None)
    others = [best for best in map(best_of, forms.values()) if best]
    verified = [other for other in others if other.measurement.status == Status.VERIFIED]
    verified.sort(key=lambda other: other.measurement.seconds or 0)
    described, program = _described(store, winner), store.program(winner.program)
    assert program
    return TunedEntry(
        operation=winner.measurement.dispatch.operation.name,
        **described.model_dump(),
        function=program.function,
        mlir=program.mlir,
        alternatives=[_described(store, other) for other in verified],
    )


def best_entry(store: Store, records: Sequence[Record]) -> TunedEntry | None:
    winner = best_of(records)
    return entry(store, winner, records) if winner else None


def _described(store: Store, record: Record) -> TunedConfig:
    measurement, program = record.measurement, store.program(record.program)
    if not program or not measurement.seconds:
        raise store.damaged(f"the MLIR or the time of {measurement.dispatch.name} is missing")
    return TunedConfig(
        config=measurement.dispatch.config.to_dict(),
        verified=measurement.status == Status.VERIFIED,
        runtime_ms=measurement.seconds * 1e3,
        gflops=measurement.dispatch.operation.gflops(measurement.seconds),
        speedup_vs_default=measurement.speedup,
        compile_flags=list(program.flags),
    )


def exportable(records: Iterable[Record]) -> list[Record]:
    """Leave out the trials that a search dropped unverified, whose IR is not kept."""
    return [
        record
        for record in records
        if record.phase != Phase.SEARCH or record.measurement.status != Status.UNVERIFIED
    ]
