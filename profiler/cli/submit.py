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
    from ..reports.lnt import check_destination
    from ..tuning.tuned_file import read_json
    from .console import record
    from .outputs import send

    check_destination(url, merge)
    for report in reports:
        read_json(report)
    sent = {str(report): send(report, url, merge, submit_timeout) for report in reports}
    record(submitted=sent)
    raise Exit(0 if all(sent.values()) else 1)
