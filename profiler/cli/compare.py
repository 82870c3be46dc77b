from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from . import options as o

if TYPE_CHECKING:
    from ..results.comparison import Change

_WHAT = "A --revision in the store, or a file from --output or --result-stdout."


def compare(
    old: Annotated[str, Argument(metavar="A", help=_WHAT)],
    new: Annotated[str, Argument(metavar="B", help="Likewise; the later one.")],
    threshold: Annotated[
        str, Option(metavar="PERCENT", help="A slowdown past this fails the command.")
    ] = "10",
    generated_dir: o.GeneratedDir = Path(),
) -> None:
    """List what got faster or slower from A to B, with the machine's drift taken out.

    Example: dispatch-profiler compare 1234 1235 --threshold=10
    """
    from collections import Counter
    from dataclasses import asdict

    from ..core.files import Workspace
    from ..workflows.compare import compare_results, parse_threshold
    from .console import note, print_table, record

    limit = parse_threshold(threshold)
    comparison = compare_results(old, new, Workspace.under(generated_dir))
    found = comparison.changes
    for warning in comparison.warnings:
        note(f"warning: {warning}.")
    if listed := [_row(change, limit) for change in found if change.verdict != "same"]:
        print_table(["Name", "Change", "A(ms)", "B(ms)", "B/A, corrected", "Drift"], listed, left=2)
    regressions = [change.name for change in found if change.is_regression(limit)]
    counts = ", ".join(f"{n} {verdict}" for verdict, n in Counter(c.verdict for c in found).items())
    print(f"{counts}; {len(regressions)} past the threshold of {100 * limit:g}%.")
    record(changes=list(map(asdict, found)), regressions=regressions)
    raise Exit(1 if regressions else 0)


def _row(change: "Change", limit: float) -> list[str]:
    from .console import number

    times = (number(seconds and seconds * 1e3, ".4f") for seconds in (change.before, change.after))
    verdict = change.verdict + (", a regression" if change.is_regression(limit) else "")
    return [
        change.name,
        verdict,
        *times,
        str(change.slowdown or "-"),
        number(change.drift, ".2f", "×"),
    ]
