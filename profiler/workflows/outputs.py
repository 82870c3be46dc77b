"""Where the results of a run go: files, the store's revisions, and LNT."""

import json
import shlex
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ..core.errors import ProfilerError, counted
from ..core.files import Workspace, check_writable, read_text, write_atomically
from ..measure.measurement import Measurement, WorkloadResult
from ..results import lnt
from ..results.store import Setting, Store
from ..results.tags import parse_tags
from ..results.tuned_json import TunedEntry, tuned_json


@dataclass(frozen=True)
class Destinations:
    """Each field means what the flag of its name does."""

    output: Path | None = None
    append: bool = False
    tags: str = ""
    export: Path | None = None
    revision: str | None = None
    machine: str | None = None
    url: str = ""
    is_lnt_named: bool = False
    merge: str = "reject"
    submit_timeout: float = 30
    result_stdout: bool = False


class Outputs:
    """Destinations are checked first. What is finished is written on leaving, even on Ctrl-C."""

    def __init__(
        self,
        flags: Destinations,
        workspace: Workspace,
        tell: Callable[[str], None],
        inputs: Sequence[Path] = (),
    ) -> None:
        self.destinations, self._workspace, self._tell = flags, workspace, tell
        self.tags = parse_tags(flags.tags)
        self._entries: list[TunedEntry] = []
        self.printed_report: dict[str, Any] | None = None
        """This holds the LNT report if that is to be printed rather than submitted."""
        self.results: list[WorkloadResult] = []
        self._report, self._started = None, time.time()
        self.failed = False
        """This is set if any result failed, or if LNT refused the report."""
        _check(flags)
        for output in filter(None, (flags.output, flags.export)):
            check_writable(output, [*inputs, *workspace.kept_files()])
        if flags.output:
            from ..results.csv import CsvReport

            self._report = CsvReport(flags.output, self.tags, append=flags.append)

    def of(self, setting: Setting) -> Self:
        self._setting = setting
        return self

    def __enter__(self) -> Self:
        return self

    def add(
        self,
        measured: Sequence[Measurement | WorkloadResult],
        entry: TunedEntry | None = None,
        *,
        followed: WorkloadResult | None = None,
    ) -> None:
        """Add results. If `followed` is given, it alone is tracked from one revision to the
        next."""
        if self._report:
            for each in measured:
                self._report.add(each, self._setting)
        if entry and self.destinations.export:
            self._entries.append(entry)
        named = [each if isinstance(each, WorkloadResult) else each.named() for each in measured]
        results = [followed] if followed else named
        self.results += results
        if self.destinations.revision:
            with Store(self._workspace.store) as store:
                store.label(
                    self.destinations.revision, self.destinations.machine, self._setting, results
                )

    def __exit__(self, error_type: object, *_: object) -> None:
        flags = self.destinations
        if self._report:
            self._report.write()
        if flags.export and self._entries:
            write_atomically(flags.export, tuned_json(self._setting, self._entries))
            self._tell(f"Exported {counted(len(self._entries), 'operation')} to {flags.export}")
        elif flags.export:
            self._tell(f"Nothing was exported to {flags.export}: no operation has a winner.")
        if flags.machine and flags.revision and self.results:
            self._publish(flags.machine, flags.revision, is_whole=not error_type)

    def _publish(self, machine: str, revision: str, *, is_whole: bool) -> None:
        flags, setting = self.destinations, self._setting
        fields = {f"tag_{key}": value for key, value in self.tags.items()}
        fields |= {lnt.HARDWARE: str(setting.target), "iree_version": setting.iree_version}
        report = lnt.report(self.results, machine, revision, self._started, fields)
        if flags.result_stdout:
            self.printed_report = report
            return
        kept = (
            self._workspace.root
            / "lnt"
            / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}.json"
        )
        write_atomically(kept, json.dumps(report))
        if is_whole and send(kept, flags.url, flags.merge, flags.submit_timeout, self._tell):
            kept.unlink()
        else:
            self.failed = True
            command = shlex.join(["dispatch-profiler", "submit", str(kept), f"--url={flags.url}"])
            self._tell(f"The report is kept. Send it with: {command}")


def send(path: Path, url: str, merge: str, timeout: float, tell: Callable[[str], None]) -> bool:
    try:
        tell(f"Submitted to {lnt.submit(read_text(path, 1 << 30), url, merge, timeout)}")
    except lnt.SubmissionError as error:
        tell(f"error: {error}.")
        return False
    return True


def _check(flags: Destinations) -> None:
    export = flags.export
    if flags.append and flags.output is None:
        raise ProfilerError("--append needs --output, the report to add to.")
    if flags.output and export and flags.output.resolve() == export.resolve():
        raise ProfilerError(f"--output and --export both name {export}. Give each its own file.")

    for name, value in (("--revision", flags.revision), ("--machine", flags.machine)):
        if value is not None and not (value.strip() and value.isprintable()):
            raise ProfilerError(f"{name} must be a line of text, and not empty.")
    wants_lnt = flags.machine or flags.result_stdout or flags.is_lnt_named
    if wants_lnt and not (flags.machine and flags.revision):
        raise ProfilerError("a report for LNT needs both --machine and --revision.")
    if flags.url:
        lnt.check_destination(flags.url, flags.merge)
