"""The files that `profile` and `tune` write."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from ..core.errors import ProfilerError
from ..core.files import check_writable, write_atomically
from ..core.measurement import Measurement, WorkloadResult
from ..tuning.export import tuned_json
from ..tuning.store import Setting
from .console import counted, note


class Outputs:
    """Paths are checked first. What is finished is written on leaving, even after Ctrl-C."""

    def __init__(
        self,
        setting: Setting,
        csv: Path | None,
        append: bool,
        tags: Mapping[str, str],
        export: Path | None,
    ) -> None:
        self._setting, self._export = setting, export
        self._entries: list[dict[str, Any]] = []
        self._report = None
        if append and csv is None:
            raise ProfilerError("--append needs --output, the report to add to.")
        if csv and export and csv.resolve() == export.resolve():
            raise ProfilerError(f"--output and --export both name {csv}. Give each its own file.")
        if csv:
            from ..reports.csv import CsvReport

            self._report = CsvReport(csv, tags, append=append)
        if export:
            check_writable(export)

    def __enter__(self) -> Self:
        return self

    def add(
        self,
        measurements: Sequence[Measurement | WorkloadResult],
        entry: dict[str, Any] | None = None,
    ) -> None:
        if self._report:
            for measurement in measurements:
                self._report.add(measurement, self._setting)
        if entry and self._export:
            self._entries.append(entry)

    def __exit__(self, *_: object) -> None:
        setting = self._setting
        if self._report:
            self._report.write()
        if self._export and self._entries:
            text = tuned_json(setting.target, setting.iree_version, setting.method, self._entries)
            write_atomically(self._export, text)
            note(f"Exported {counted(len(self._entries), 'operation')} to {self._export}")
        elif self._export:
            note(f"Nothing was exported to {self._export}: no operation has a winner.")
