"""The flags that say where results go besides the terminal."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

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
class Publishing:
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
