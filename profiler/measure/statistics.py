"""Comparing rivals by their times in the same rounds."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import comb, sqrt
from statistics import NormalDist, median

CONFIDENCE = 0.95
MIN_ROUNDS = 6
"""Fewer rounds cannot give an interval of that confidence."""
# Where a kernel's code and buffers land in memory moves its time by about this much.
_SMALLEST_REAL_DIFFERENCE = 0.01


@dataclass(frozen=True)
class Speedup:
    """A speed-up is a ratio of times with its 95% confidence interval."""

    ratio: float
    low: float
    high: float

    @property
    def is_tie(self) -> bool:
        return not self.is_faster and self.high >= 1 / (1 + _SMALLEST_REAL_DIFFERENCE)

    @property
    def is_faster(self) -> bool:
        return self.low > 1 + _SMALLEST_REAL_DIFFERENCE

    def __str__(self) -> str:
        return f"{self.ratio:.2f}× ({self.low:.2f}–{self.high:.2f})"


def speedup(times: Sequence[float], baseline_times: Sequence[float]) -> Speedup:
    """Return the median of paired ratios, with the sign test's interval, which resists outliers."""
    ratios = sorted(base / own for own, base in zip(times, baseline_times, strict=True))
    count, outside = len(ratios), 0
    tail = comb(count, 0) + comb(count, 1)
    while 2 * tail / 2**count <= 1 - CONFIDENCE:
        outside += 1
        tail += comb(count, outside + 1)
    return Speedup(median(ratios), ratios[outside], ratios[-1 - outside])


def unpaired_ratio(times: Sequence[float], other_times: Sequence[float]) -> Speedup:
    """Return the median ratio over all pairs, with the Mann-Whitney test's interval."""
    ratios = sorted(own / other for own in times for other in other_times)
    deviation = sqrt(len(ratios) * (len(times) + len(other_times) + 1) / 12)
    outside = max(
        0, int(len(ratios) / 2 - NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * deviation) - 1
    )
    return Speedup(median(ratios), ratios[outside], ratios[-1 - outside])
