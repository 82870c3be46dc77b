"""The CSV report, with the columns of IREE's former dispatch profiler first."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from ..core.errors import ProfilerError
from ..core.files import check_writable, read_text, write_atomically
from ..core.program import Status
from ..measure.measurement import Measurement, WorkloadResult
from ..recipes.base import recipe_of
from .store import Setting
from .tags import COLUMNS

_VERIFICATION = {Status.VERIFIED: "SUCCESS", Status.UNVERIFIED: "Not verified"}
_MAX_BYTES = 1 << 30


def _escaped(text: str) -> str:
    """Escape text so that no spreadsheet takes it for a formula."""
    text = text.encode(errors="replace").decode()
    return (
        f"'{text}"
        if text.lstrip().startswith(("=", "+", "-", "@")) or text[:1] in ("\t", "\r")
        else text
    )


def _shared_cells(measured: Measurement | WorkloadResult, setting: Setting) -> dict[str, object]:
    seconds, spread, target = measured.seconds, measured.spread, setting.target
    return {
        "Provider": "IREE Codegen",
        "Verification": _VERIFICATION.get(measured.status, "FAILED"),
        "Runtime(ms)": seconds and float(f"{seconds * 1e3:.6g}"),
        "Status": measured.status.value,
        "Reason": _escaped(measured.reason),
        "Spread(%)": spread and round(100 * spread, 2),
        "Samples": len(measured.samples),
        "Backend": target.backend,
        "Arch": target.arch,
        "Threads": target.threads,
        "Timing": setting.method,
        "IREE version": setting.iree_version,
        "Hardware": _escaped(str(target)),
        "Times(ms)": " ".join(f"{sample * 1e3:.6g}" for sample in measured.samples),
        "Reference(ms)": " ".join(f"{sample * 1e3:.6g}" for sample in measured.drift),
    }


def _dispatch_cells(measurement: Measurement) -> dict[str, object]:
    dispatch, seconds = measurement.dispatch, measurement.seconds
    operation, config = dispatch.operation, dispatch.config
    core, instruction = recipe_of(config).hardware_classes
    return {
        "op_kind": operation.kind,
        "Operation": operation.name,
        "bytes": operation.bytes,
        "flops": operation.flops,
        **operation.csv_cells,
        "split_k_mode": "parallel" if config.slices > 1 else "N/A",
        "split_k_slices": config.slices if config.slices > 1 else "N/A",
        "Tile config": config.name,
        "Core class": core,
        "Instruction class": instruction,
        "GFLOPs": seconds and float(f"{operation.gflops(seconds):.6g}"),
        "Dispatch": dispatch.name,
        "Recipe": config.recipe,
        "Batch size": measurement.launches,
        "Speedup": measurement.speedup and round(measurement.speedup, 4),
    }


def _workload_cells(result: WorkloadResult) -> dict[str, object]:
    notes = result.notes
    return {
        "op_kind": result.kind,
        **dict.fromkeys(("Operation", "Dispatch"), _escaped(result.name)),
        "flops": result.flops and round(result.flops),
        "lhs": notes.get("inputs"),
        "result": notes.get("dtype"),
        "Tile config": _escaped(notes.get("pipeline", "")),
        "GFLOPs": result.gflops and float(f"{result.gflops:.6g}"),
        "Speedup": notes.get("speedup") and round(notes["speedup"], 4),
    }


def _row(measured: Measurement | WorkloadResult, setting: Setting) -> list[object]:
    cells = (
        _dispatch_cells(measured)
        if isinstance(measured, Measurement)
        else _workload_cells(measured)
    )
    return list(map((cells | _shared_cells(measured, setting)).get, COLUMNS))


def table_of(measurements: Sequence[Measurement], setting: Setting) -> pd.DataFrame:
    return pd.DataFrame([_row(each, setting) for each in measurements], columns=list(COLUMNS))


def read_table(text: str) -> pd.DataFrame:
    """Read a report's cells as text. Raise `ValueError` if it is not a report."""
    cells = pd.read_csv(io.StringIO(text), dtype=object, na_filter=False, header=None)
    header = list(cells.iloc[0])
    if "Operation" not in header or len(set(header)) < len(header):
        raise ValueError
    return cells.iloc[1:].set_axis(header, axis="columns")


class CsvReport:
    """A report checks its file when it is made, so a bad path fails before anything is measured."""

    def __init__(self, path: Path, tags: Mapping[str, str], *, append: bool) -> None:
        check_writable(path)
        self._path, self._append = path, append
        self._tags = {_escaped(key): _escaped(value) for key, value in tags.items()}
        self._rows: list[list[object]] = []
        self._earlier()

    def add(self, measured: Measurement | WorkloadResult, setting: Setting) -> None:
        self._rows.append([*self._tags.values(), *_row(measured, setting)])

    def write(self) -> None:
        if not self._rows:
            return
        table = pd.DataFrame(self._rows, columns=[*self._tags, *COLUMNS], dtype=object)
        earlier = self._earlier()
        if earlier is not None:
            table = pd.concat([earlier, table], ignore_index=True)
        write_atomically(self._path, table.to_csv(index=False))

    def _earlier(self) -> pd.DataFrame | None:
        """Read the rows to append to as text, so that they are written back unchanged."""
        if not self._append or not self._path.is_file():
            return None
        text = read_text(self._path, _MAX_BYTES)
        if not text.strip():
            return None
        try:
            return read_table(text)
        except ValueError:
            raise ProfilerError(
                f"cannot append to {self._path}: it is not a comma-separated report whose first "
                "row names the columns. Choose another --output."
            ) from None
