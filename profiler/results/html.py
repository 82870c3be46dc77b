"""The HTML report: one file, with its data and Plotly inside."""

import base64
import json
import shlex
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from ..measure.measurement import best_ceilings
from ..operations.base import Operation
from .store import Phase, Record, Store, StoredSetting
from .winners import best_of, exportable

_PAGE = Path(__file__).with_name("page")


def report_data(
    store: Store, setting: StoredSetting, operations: Sequence[Operation], notes: Sequence[str]
) -> dict[str, Any]:
    workloads, tags = store.workloads(setting.key), store.tags_of_runs()
    latest = {(each.kind, each.name): each for each in workloads}
    summaries, trials = [], []
    for index, operation in enumerate(operations):
        records = store.records(setting.key, operation)
        summaries.append(_summary(store, operation, records))
        trials += [_trial(index, record, tags) for record in records]
    return {
        "target": str(setting.target),
        "iree_version": setting.iree_version,
        "timing": setting.method,
        "notes": list(notes),
        "ceilings": best_ceilings(workloads),
        "operations": summaries,
        "trials": trials,
        "models": [each.to_dict() for each in latest.values() if each.kind == "model"],
        "workloads": [
            each.to_dict() for each in latest.values() if each.kind in ("bench", "kernelbench")
        ],
    }


def _milliseconds(record: Record) -> float | None:
    """Prefer a search's score to the raw time, since it has the machine's drift taken out."""
    seconds = record.notes.get("score") or record.measurement.seconds
    return float(f"{seconds * 1e3:.6g}") if seconds else None


def _summary(store: Store, operation: Operation, records: Sequence[Record]) -> dict[str, Any]:
    # With dynamic shapes, times are geometric means, and so is the work.
    sizes = (
        [operation.at(each) for each in operation.spread_sizes()]
        if operation.ranges
        else [operation]
    )
    work = {
        key: round(geometric_mean(getattr(each, key) for each in sizes))
        for key in ("flops", "bytes")
    }
    summary = {"name": operation.name, **work}
    winner = best_of(exportable(records))
    program = winner and store.program(winner.program)
    if not winner or not program:
        return {**summary, "winner": None, "rivals": {}}
    # Records from the winner's own run sort last, and so replace the others.
    stock = [
        each
        for each in records
        if each.measurement.dispatch.config.is_stock and _milliseconds(each)
    ]
    stock.sort(key=lambda each: (each.run == winner.run, each.phase != Phase.SEARCH))
    rivals = {each.measurement.dispatch.config.label: _milliseconds(each) for each in stock}
    for library in ("numpy", "cuBLAS"):
        if seconds := winner.notes.get(f"{library.lower()}_seconds"):
            rivals[library] = seconds * 1e3
    command = [
        "iree-compile",
        f"{operation.name}.mlir",
        *program.flags,
        "-o",
        f"{operation.name}.vmfb",
    ]
    described = {
        "config": winner.measurement.dispatch.config.to_dict(),
        "label": winner.measurement.dispatch.config.label,
        "status": winner.measurement.status,
        "ms": _milliseconds(winner),
        "speedup": winner.measurement.speedup,
        "command": shlex.join(command),
        "deflated_mlir": base64.b64encode(zlib.compress(program.mlir.encode())).decode(),
    }
    return {**summary, "winner": described, "rivals": rivals}


def _trial(operation: int, record: Record, tags: Mapping[str, Mapping[str, str]]) -> dict[str, Any]:
    config = record.measurement.dispatch.config
    return {
        "operation": operation,
        "label": config.label,
        "config": config.to_dict(),
        "phase": record.phase,
        "status": record.measurement.status,
        "reason": record.measurement.reason,
        "ms": _milliseconds(record),
        "search": record.notes.get("search"),
        "elapsed": record.notes.get("elapsed"),
        "tags": ", ".join(f"{key}:{value}" for key, value in tags.get(record.run, {}).items()),
    }


def render(data: Mapping[str, Any]) -> str:
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(_PAGE), autoescape=True)
    return environment.get_template("report.html").render(
        target=data["target"],
        # With no "<" in it, no text can end the element that holds it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        plotly=get_plotlyjs(),
        style=(_PAGE / "report.css").read_text("utf-8"),
        script="\n".join((_PAGE / name).read_text("utf-8") for name in ("tables.js", "charts.js")),
    )
