"""Tuned JSON: the best dispatch of each operation, with the IR and flags that were timed."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from ..core.measurement import Status
from ..core.target import Target
from .store import Phase, Record, Store

FORMAT_VERSION = 1


def best_of(records: Sequence[Record]) -> Record | None:
    """The fastest of records that are oldest first. An unverified one wins only among its like."""
    latest: dict[str, Record] = {}
    condemned = set()
    for record in records:
        status = record.measurement.status
        if status == Status.WRONG:
            condemned.add(record.program)
        elif record.measurement.samples and not status.failed:
            known = latest.get(record.program)
            if known is None or _standing(record) >= _standing(known):
                latest[record.program] = record
    sound = [record for key, record in latest.items() if key not in condemned]
    top = max(map(_standing, sound), default=None)
    runs = defaultdict(list)
    for record in sound:
        if _standing(record) == top:
            runs[record.run].append(record)
    # Times compare within a run. Between runs the machine drifts, so speed-ups do.
    leaders = [min(run, key=_place_in_run) for run in runs.values()]
    return max(leaders, key=lambda record: record.measurement.speedup or 0, default=None)


def _standing(record: Record) -> tuple[bool, bool]:
    """Verified beats unverified, and a race's time beats the few samples of a search's trial."""
    return record.measurement.status == Status.VERIFIED, record.phase != Phase.SEARCH


def _place_in_run(record: Record) -> tuple[bool, bool, float]:
    seconds = record.notes.get("score") or record.measurement.seconds or 0
    return record.phase != Phase.WINNER, record.phase != Phase.FINAL, seconds


def entry(store: Store, winner: Record, records: Sequence[Record]) -> dict[str, Any]:
    forms = defaultdict(list)
    for record in records:
        forms[record.measurement.dispatch.config.form].append(record)
    forms.pop(winner.measurement.dispatch.config.form, None)
    others = [best for best in map(best_of, forms.values()) if best]
    verified = [other for other in others if other.measurement.status == Status.VERIFIED]
    verified.sort(key=lambda other: other.measurement.seconds or 0)
    return {
        "operation": winner.measurement.dispatch.operation.name,
        **_described(store, winner),
        "alternatives": [_described(store, other, with_mlir=False) for other in verified],
    }


def _described(store: Store, record: Record, *, with_mlir: bool = True) -> dict[str, Any]:
    measurement, program = record.measurement, store.program(record.program)
    assert measurement.seconds
    assert program
    fields = {
        "config": measurement.dispatch.config.to_dict(),
        "verified": measurement.status == Status.VERIFIED,
        "runtime_ms": measurement.seconds * 1e3,
        "gflops": measurement.dispatch.operation.gflops(measurement.seconds),
        "speedup_vs_default": measurement.speedup,
        "compile_flags": list(program.flags),
    }
    return {**fields, "function": program.function, "mlir": program.mlir} if with_mlir else fields


def exportable(records: Iterable[Record]) -> list[Record]:
    """Without the trials that a search dropped unverified, whose IR is not kept."""
    return [
        record
        for record in records
        if record.phase != Phase.SEARCH or record.measurement.status != Status.UNVERIFIED
    ]


def tuned_json(
    target: Target, iree_version: str, method: str, entries: Sequence[dict[str, Any]]
) -> str:
    document = {
        "format_version": FORMAT_VERSION,
        "iree_version": iree_version,
        "target": {
            **target.to_dict(),
            "driver": target.driver,
            "allocator": target.allocator,
            "caller_scheduling": "batch" if target.threads > 1 else "default",
        },
        "timing": method,
        "entries": entries,
    }
    return json.dumps(document, indent=2) + "\n"
