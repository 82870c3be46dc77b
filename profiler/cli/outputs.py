"""Where the results of a run go: files, the store's revisions, and LNT."""

import json
import shlex
import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from ..core.errors import ProfilerError
from ..core.files import Workspace, check_writable, read_text, write_atomically
from ..core.measurement import Measurement, WorkloadResult
from ..reports import lnt
from ..reports.tags import parse_tags
from ..tuning.export import tuned_json
from ..tuning.store import Setting, Store
from .console import counted, json_output, note, record, record_only
from .publishing import DEFAULT_URL, Publishing


class Outputs:
    """Flags are checked first. What is finished is written on leaving, even after Ctrl-C."""

    def __init__(self, flags: Publishing, workspace: Workspace, export: Path | None = None) -> None:
        self._flags, self._workspace, self._export = flags, workspace, export
        self.tags = parse_tags(flags.tags)
        self._entries: list[dict[str, Any]] = []
        self._results: list[WorkloadResult] = []
        self._report, self._stdout, self._started = None, ExitStack(), time.time()
        self.failed = False
        """Whether any result failed the run, or LNT did not take them."""
        _check(flags, export)
        if flags.output:
            from ..reports.csv import CsvReport

            self._report = CsvReport(flags.output, self.tags, append=flags.append)

    def of(self, setting: Setting) -> Self:
        self._setting = setting
        return self

    def __enter__(self) -> Self:
        if self._flags.result_stdout:
            self._stdout.enter_context(json_output())
        record(target=self._setting.target.to_dict(), results=[])
        return self

    def add(
        self,
        measured: Sequence[Measurement | WorkloadResult],
        entry: dict[str, Any] | None = None,
        *,
        followed: WorkloadResult | None = None,
    ) -> None:
        """`followed` stands for them all from one revision to the next."""
        if self._report:
            for each in measured:
                self._report.add(each, self._setting)
        if entry and self._export:
            self._entries.append(entry)
        named = [each if isinstance(each, WorkloadResult) else each.named() for each in measured]
        results = [followed] if followed else named
        self._results += results
        if self._flags.revision:
            with Store(self._workspace.store) as store:
                store.label(self._flags.revision, self._flags.machine, self._setting, results)

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._stdout:
            setting = self._setting
            record(results=[result.to_dict() for result in self._results])
            if self._report:
                self._report.write()
            if self._export and self._entries:
                text = tuned_json(
                    setting.target, setting.iree_version, setting.method, self._entries
                )
                write_atomically(self._export, text)
                note(f"Exported {counted(len(self._entries), 'operation')} to {self._export}")
            elif self._export:
                note(f"Nothing was exported to {self._export}: no operation has a winner.")
            if self._flags.machine and self._flags.revision and self._results:
                self._publish(self._flags.machine, self._flags.revision, is_whole=not error_type)

    def _publish(self, machine: str, revision: str, *, is_whole: bool) -> None:
        flags, setting = self._flags, self._setting
        fields = {f"tag_{key}": value for key, value in self.tags.items()}
        fields |= {lnt.HARDWARE: str(setting.target), "iree_version": setting.iree_version}
        report = lnt.report(self._results, machine, revision, self._started, fields)
        if flags.result_stdout:
            record_only(report)
            return
        kept = (
            self._workspace.root
            / "lnt"
            / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}.json"
        )
        write_atomically(kept, json.dumps(report))
        if is_whole and send(kept, flags.url, flags.merge, flags.submit_timeout):
            kept.unlink()
        else:
            self.failed = True
            command = shlex.join(["dispatch-profiler", "submit", str(kept), f"--url={flags.url}"])
            note(f"The report is kept. Send it with: {command}")


def send(path: Path, url: str, merge: str, timeout: float) -> bool:
    try:
        note(f"Submitted to {lnt.submit(read_text(path, 1 << 30), url, merge, timeout)}")
    except lnt.SubmissionError as error:
        note(f"error: {error}.")
        return False
    return True


def _check(flags: Publishing, export: Path | None) -> None:
    if flags.append and flags.output is None:
        raise ProfilerError("--append needs --output, the report to add to.")
    if flags.output and export and flags.output.resolve() == export.resolve():
        raise ProfilerError(f"--output and --export both name {export}. Give each its own file.")
    if export:
        check_writable(export)
    for name, value in (("--revision", flags.revision), ("--machine", flags.machine)):
        if value is not None and not (value.strip() and value.isprintable()):
            raise ProfilerError(f"{name} must be a line of text, and not empty.")
    wants_lnt = flags.machine or flags.result_stdout or flags.url != DEFAULT_URL
    if wants_lnt and not (flags.machine and flags.revision):
        raise ProfilerError("a report for LNT needs both --machine and --revision.")
    lnt.check_destination(flags.url, flags.merge)
