from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from . import publishing as p


def submit(
    reports: Annotated[
        list[Path], Argument(metavar="FILE...", help="Reports that were kept, or printed.")
    ],
    url: p.Url = p.DEFAULT_URL,
    merge: p.Merge = "reject",
    submit_timeout: p.SubmitTimeout = 30,
) -> None:
    """Send reports to an LNT server.

    Example: dispatch-profiler submit generated/lnt/*.json
    """
    from ..core.json_text import read_json
    from ..results.lnt import check_destination
    from ..workflows.outputs import send
    from .console import note, record

    check_destination(url, merge)
    for report in reports:
        read_json(report)
    sent = {str(report): send(report, url, merge, submit_timeout, note) for report in reports}
    record(submitted=sent)
    raise Exit(0 if all(sent.values()) else 1)
