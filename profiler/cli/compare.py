from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from . import options as o

if TYPE_CHECKING:
    from ..reports.comparison import Change, Results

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
    import re
    from collections import Counter
    from dataclasses import asdict

    from ..core.errors import ProfilerError, quoted
    from ..reports.comparison import FEWEST_SAMPLES, changes
    from .console import note, print_table, record

    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)? ?%?", threshold):
        raise ProfilerError(f"--threshold: {quoted(threshold)} is not a percentage, such as 10.")
    limit = float(threshold.rstrip("% ")) / 100
    before, after = _results(old, generated_dir), _results(new, generated_dir)
    found = changes(before, after)
    if all(change.verdict in ("added", "removed") for change in found):
        raise ProfilerError(f"{old} and {new} have no result in common.")
    counted = (len(test.samples) for each in (before, after) for test in each.tests.values())
    if any(0 < count < FEWEST_SAMPLES for count in counted):
        note(f"warning: with under {FEWEST_SAMPLES} samples, noise cannot be told from a change.")
    if before.machines != after.machines:
        old_machine, new_machine = ("; ".join(sorted(each.machines)) for each in (before, after))
        note(f"warning: the machines differ: {old_machine}, and {new_machine}.")
    if any(change.slowdown and change.drift is None for change in found):
        note("warning: some results have no reference workload, so they are not corrected.")
    if listed := [_row(change, limit) for change in found if change.verdict != "same"]:
        print_table(["Name", "Change", "A(ms)", "B(ms)", "B/A, corrected", "Drift"], listed, left=2)
    regressions = [change.name for change in found if change.is_regression(limit)]
    counts = ", ".join(f"{n} {verdict}" for verdict, n in Counter(c.verdict for c in found).items())
    print(f"{counts}; {len(regressions)} past the threshold of {100 * limit:g}%.")
    record(changes=list(map(asdict, found)), regressions=regressions)
    raise Exit(1 if regressions else 0)


def _results(name: str, generated_dir: Path) -> "Results":
    import os

    from ..core.errors import ProfilerError, quoted
    from ..core.files import Workspace
    from ..reports.comparison import Results
    from ..reports.result_files import machine_label, read_results
    from ..tuning.store import Store

    if os.path.isfile(name):
        return read_results(Path(name))
    path, known = Workspace.under(generated_dir).store, []
    if path.is_file():
        with Store(path) as store:
            known = store.revisions()
            latest = {row[2].name: row for row in store.labelled(name)} if name in known else {}
        if latest:
            machines = frozenset(
                machine_label(label, str(target)) for label, target, _ in latest.values()
            )
            return Results(name, machines, {key: row[2] for key, row in latest.items()})
    raise ProfilerError(
        f"{quoted(name)} is neither a file nor a revision in the store. "
        f"The latest revisions are: {', '.join(known[:10]) or 'none; label runs with --revision'}."
    )


def _row(change: "Change", limit: float) -> list[str]:
    from .console import number

    times = (number(seconds and seconds * 1e3, ".4f") for seconds in (change.before, change.after))
    verdict = change.verdict + ", a regression" * change.is_regression(limit)
    return [
        change.name,
        verdict,
        *times,
        str(change.slowdown or "-"),
        number(change.drift, ".2f", "×"),
    ]
