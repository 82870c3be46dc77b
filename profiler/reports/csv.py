"""The CSV report, with the columns of IREE's former dispatch profiler first."""

import io
from collections.abc import Iterable, Mapping
from pathlib import Path

import pandas as pd

from ..core.errors import ProfilerError
from ..core.files import check_writable, read_text, write_atomically
from ..core.measurement import Measurement, Status
from ..core.target import Target
from .tags import COLUMNS

_VERIFICATION = {Status.VERIFIED: "SUCCESS", Status.UNVERIFIED: "Not verified"}
# Each recipe's core class and instruction class; the rest use a CPU's vectors.
_CLASSES = {
    "stock": ("default", "default"),
    "simt": ("simt", "ffma"),
    "spirv": ("simt", "ffma"),
    "mma": ("tensorcore", "mmasync"),
}
_MAX_BYTES = 1 << 30


def _inert(text: str) -> str:
    """Text that no spreadsheet takes for a formula."""
    text = text.encode(errors="replace").decode()
    return (
        f"'{text}"
        if text.lstrip().startswith(("=", "+", "-", "@")) or text[:1] in ("\t", "\r")
        else text
    )


def _row(measurement: Measurement, target: Target, method: str, iree_version: str) -> list[object]:
    dispatch, seconds, spread = measurement.dispatch, measurement.seconds, measurement.spread
    operation, config = dispatch.operation, dispatch.config
    return [
        *("IREE Codegen", operation.kind, operation.name, operation.bytes, operation.flops),
        *(operation.batch, operation.m, operation.n, operation.k),
        *operation.operand_labels,
        *(("parallel", config.slices) if config.slices > 1 else ("N/A", "N/A")),
        config.name,
        *_CLASSES.get(config.recipe, ("simd", "fma")),
        _VERIFICATION.get(measurement.status, "FAILED"),
        seconds and float(f"{seconds * 1e3:.6g}"),
        seconds and float(f"{operation.gflops(seconds):.6g}"),
        *(dispatch.name, config.recipe, measurement.status.value, _inert(measurement.reason)),
        spread and round(100 * spread, 2),
        measurement.speedup and round(measurement.speedup, 4),
        *(len(measurement.samples), measurement.launches),
        *(target.backend, target.arch, target.threads, method, iree_version),
    ]


class CsvReport:
    """Checks its file when it is made, so that a bad path is told before anything is measured."""

    def __init__(self, path: Path, tags: Mapping[str, str], *, append: bool) -> None:
        check_writable(path)
        self._path, self._append = path, append
        self._tags = {_inert(key): _inert(value) for key, value in tags.items()}
        self._rows: list[list[object]] = []
        self._earlier()

    def add(
        self, measurements: Iterable[Measurement], target: Target, method: str, iree_version: str
    ) -> None:
        tags = list(self._tags.values())
        self._rows += [tags + _row(each, target, method, iree_version) for each in measurements]

    def write(self) -> None:
        if not self._rows:
            return
        table = pd.DataFrame(self._rows, columns=[*self._tags, *COLUMNS], dtype=object)
        earlier = self._earlier()
        if earlier is not None:
            table = pd.concat([earlier, table], ignore_index=True)
        write_atomically(self._path, table.to_csv(index=False))

    def _earlier(self) -> pd.DataFrame | None:
        """The rows to append to, as text, so that they are written back unchanged."""
        if not self._append or not self._path.is_file():
            return None
        text = read_text(self._path, _MAX_BYTES)
        if not text.strip():
            return None
        try:
            cells = pd.read_csv(io.StringIO(text), dtype=object, na_filter=False, header=None)
            header = list(cells.iloc[0])
            if "Operation" in header and len(set(header)) == len(header):
                return cells.iloc[1:].set_axis(header, axis="columns")
        except ValueError:
            pass
        raise ProfilerError(
            f"cannot append to {self._path}: it is not a comma-separated report whose first row "
            "names the columns. Choose another --output."
        )
