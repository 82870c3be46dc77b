"""Reading results back, from our CSV reports and from LNT's JSON."""

import io
import json
import re
from collections.abc import Iterable
from itertools import dropwhile
from math import isfinite
from pathlib import Path
from typing import Any

from ..core.errors import ProfilerError
from ..core.files import read_text
from ..core.json_text import parse_json
from ..core.program import Status
from ..measure.measurement import WorkloadResult
from .comparison import Results
from .lnt import DRIFT, HARDWARE

_MAX_BYTES = 1 << 30


def read_results(path: Path) -> Results:
    text = read_text(path, _MAX_BYTES)
    try:
        machines, tests = (_from_lnt if text.lstrip().startswith("{") else _from_csv)(text, path)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise ProfilerError(
            f"{path} is not a result file. Give what --result-stdout printed, or --output wrote, "
            "with its columns Dispatch, Hardware, Times(ms) and Reference(ms)."
        ) from None
    return Results(str(path), frozenset(machines), {test.name: test for test in tests})


def _seconds(values: Iterable[Any], unit: float = 1) -> tuple[float, ...]:
    times = tuple(float(value) * unit for value in values)
    if not all(isfinite(time) and time > 0 for time in times):
        raise ValueError
    return times


def _result(name: str, samples: tuple[float, ...], drift: tuple[float, ...]) -> WorkloadResult:
    status = Status.UNVERIFIED if samples else Status.RUN_FAILED
    return WorkloadResult("", name, status, samples=samples, drift=drift)


def _from_lnt(text: str, path: Path) -> tuple[list[str], list[WorkloadResult]]:
    report, tests = parse_json(text, str(path)), []
    drifts = json.loads(report["run"].get(DRIFT, "{}"))
    for test in report["tests"]:
        name, times = str(test["name"]), test.get("execution_time", [])
        samples = _seconds(times if isinstance(times, list) else [times])
        tests.append(_result(name, samples, _seconds(drifts.get(name, ()))))
    return [machine_label(report["machine"]["name"], report["run"].get(HARDWARE, ""))], tests


def _from_csv(text: str, path: Path) -> tuple[set[str], list[WorkloadResult]]:
    import pandas as pd

    # A spreadsheet may have saved it again, with its own separator and rows of its own.
    lines = list(dropwhile(lambda line: "dispatch" not in _words(line), text.splitlines(True)))
    separator = max(",;\t|", key=lines[0].count)
    table = pd.read_csv(io.StringIO("".join(lines)), sep=separator, dtype=str, na_filter=False)
    table = table.rename(columns=lambda name: "".join(_words(name))).map(str.strip)
    statuses = table["status"].str.lower().isin(list(Status)) if "status" in table else True
    rows = table[(table["dispatch"] != "") & statuses].to_dict("records")
    tests = [
        _result(
            row["dispatch"],
            *(_seconds(row[c].replace(",", ".").split(), 1e-3) for c in ("timesms", "referencems")),
        )
        for row in rows
    ]
    return {row["hardware"] for row in rows}, tests


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z]+", text.lower())


def machine_label(name: str | None, hardware: str) -> str:
    return f"{name}: {hardware}" if name and hardware else name or hardware
