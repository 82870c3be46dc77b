"""Comparing two revisions or result files."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import ProfilerError, quoted
from ..core.files import Workspace
from ..results.comparison import FEWEST_SAMPLES, Change, Results, changes
from ..results.result_files import machine_label, read_results
from ..results.store import Store


@dataclass(frozen=True)
class Comparison:
    changes: list[Change]
    warnings: list[str]


def parse_threshold(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)? ?%?", text):
        raise ProfilerError(f"--threshold: {quoted(text)} is not a percentage, such as 10.")
    return float(text.rstrip("% ")) / 100


def compare_results(old: str, new: str, workspace: Workspace) -> Comparison:
    before, after = _results(old, workspace), _results(new, workspace)
    found, warnings = changes(before, after), []
    if all(change.verdict in ("added", "removed") for change in found):
        raise ProfilerError(f"{old} and {new} have no result in common.")
    counts = (len(test.samples) for each in (before, after) for test in each.tests.values())
    if any(0 < count < FEWEST_SAMPLES for count in counts):
        warnings.append(f"with under {FEWEST_SAMPLES} samples, noise cannot be told from a change")
    if before.machines != after.machines:
        old_machine, new_machine = ("; ".join(sorted(each.machines)) for each in (before, after))
        warnings.append(f"the machines differ: {old_machine}, and {new_machine}")
    if any(change.slowdown and change.drift is None for change in found):
        warnings.append("some results have no reference workload, so they are not corrected")
    return Comparison(found, warnings)


def _results(name: str, workspace: Workspace) -> Results:
    if os.path.isfile(name):
        return read_results(Path(name))
    known = []
    if workspace.store.is_file():
        with Store(workspace.store) as store:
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
