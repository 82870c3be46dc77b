"""What got faster or slower between two sets of results."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median

from ..measure.measurement import WorkloadResult
from ..measure.statistics import Speedup, unpaired_ratio

# Separate runs of one kernel differ by up to about this much even when the machine is steady.
NOISE = 0.05
FEWEST_SAMPLES = 4
"""Each side needs this many samples for a 95% interval."""


@dataclass(frozen=True)
class Results:
    name: str
    machines: frozenset[str]
    tests: Mapping[str, WorkloadResult]

    def of(self, name: str) -> WorkloadResult | None:
        """Find a test, or else the one failure of its file, if that could not be imported."""
        return self.tests.get(name) or self.tests.get(name.rpartition(":")[0])


@dataclass(frozen=True)
class Change:
    name: str
    verdict: str
    """This is `faster`, `slower`, `same`, `broken`, `fixed`, `failing`, `added` or `removed`."""
    before: float | None = None
    after: float | None = None
    slowdown: Speedup | None = None
    """This is the new time over the old, with the machine's drift taken out."""
    drift: float | None = None
    """This is the drift probe's new time over its old, or None if one side lacks it."""

    def is_regression(self, threshold: float) -> bool:
        is_past = self.slowdown is not None and self.slowdown.ratio > 1 + threshold
        return self.verdict == "broken" or (self.verdict == "slower" and is_past)


def changes(old: Results, new: Results) -> list[Change]:
    """List the changes, the largest slowdown first."""
    found = [_change(name, old.of(name), new.of(name)) for name in {**old.tests, **new.tests}]
    return sorted(found, key=lambda change: -(change.slowdown.ratio if change.slowdown else 1e9))


def _change(name: str, old: WorkloadResult | None, new: WorkloadResult | None) -> Change:
    if old is None or new is None:
        before, after = (each.seconds if each else None for each in (old, new))
        return Change(name, "removed" if old else "added", before, after)
    if not old.samples or not new.samples:
        verdict = "broken" if old.samples else "fixed" if new.samples else "failing"
        return Change(name, verdict, old.seconds, new.seconds)
    sides, drift = [list(old.samples), list(new.samples)], None
    if all(len(each.drift) == len(each.samples) for each in (old, new)):
        drift = median(new.drift) / median(old.drift)
        sides = [
            [s / y for s, y in zip(each.samples, each.drift, strict=True)] for each in (old, new)
        ]
    slowdown = unpaired_ratio(sides[1], sides[0])
    verdict = "same"
    if slowdown.low > 1 + NOISE:
        verdict = "slower"
    elif slowdown.high < 1 / (1 + NOISE):
        verdict = "faster"
    return Change(name, verdict, old.seconds, new.seconds, slowdown, drift)
