"""The flags that say where results go besides the terminal."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from ..core.files import Workspace
    from ..results.store import Setting
    from ..workflows.outputs import Outputs

DEFAULT_URL = "http://localhost:8000/db_default/v4/nts/submitRun"

Url = Annotated[str, Option("--url", metavar="URL", help="Where an LNT server takes runs.")]
Merge = Annotated[
    str,
    Option("--merge", metavar="NAME", help="If LNT has the revision: reject, replace or append."),
]
SubmitTimeout = Annotated[
    float,
    Option("--submit-timeout", metavar="SECONDS", min=0.1, max=86400, help="For LNT to answer."),
]


@dataclass(frozen=True)
class PublishingFlags:
    output: Annotated[
        Path | None, Option("--output", metavar="FILE", help="Write a CSV report.")
    ] = None
    append: Annotated[bool, Option("--append", help="Add to that report instead.")] = False
    tags: Annotated[
        str, Option("--tags", metavar="KEY:VALUE,...", help="Extra columns, first in the report.")
    ] = ""
    revision: Annotated[
        str | None,
        Option("--revision", metavar="TEXT", help="Label the run, for `compare` and LNT."),
    ] = None
    machine: Annotated[
        str | None, Option("--machine", metavar="NAME", help="Submit to LNT under this name.")
    ] = None
    url: Url = DEFAULT_URL
    merge: Merge = "reject"
    submit_timeout: SubmitTimeout = 30
    result_stdout: Annotated[
        bool, Option("--result-stdout", help="Print LNT's JSON instead of submitting it.")
    ] = False

    def outputs(
        self, workspace: "Workspace", export: Path | None = None, inputs: Sequence[Path] = ()
    ) -> "Outputs":
        from ..workflows.outputs import Destinations, Outputs
        from .console import note

        is_lnt_named = self.url != DEFAULT_URL
        destinations = Destinations(**asdict(self), export=export, is_lnt_named=is_lnt_named)
        return Outputs(destinations, workspace, note, inputs)


@contextmanager
def published(outputs: "Outputs", setting: "Setting") -> Iterator[None]:
    """Write what is finished on leaving, and give it to --json and --result-stdout."""
    from .console import json_output, record, record_only

    with json_output() if outputs.destinations.result_stdout else nullcontext():
        record(target=setting.target.to_dict(), results=[])
        try:
            with outputs.of(setting):
                yield
        finally:
            record(results=[result.to_dict() for result in outputs.results])
            if outputs.printed_report:
                record_only(outputs.printed_report)
