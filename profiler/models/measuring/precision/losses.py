"""What narrowing costs: how far a build's outputs are from the exact ones, over samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

import numpy as np

from ....core.arrays import Array
from ....core.errors import ProfilerError, quoted
from ...planning.precision import Metric
from ...samples import MASKED

# Two sets of samples have means that differ by √2 standard errors, and seldom by 2.5 times that.
_STANDARD_ERRORS = 3.5
# Samples that were gathered together are more alike than later inputs are like them.
_DRIFT = 0.1
_MARGIN_OF_ONE_SAMPLE = 0.25


def relative_l2(output: Array, expected: Array) -> float:
    """The huge values that masks leave have to be matched, and add nothing to the size."""
    if output.shape != expected.shape:
        return inf
    own, wanted = output.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    is_same = (own == wanted) | (np.isnan(own) & np.isnan(wanted))
    with np.errstate(invalid="ignore", over="ignore"):
        apart = np.linalg.norm(np.where(is_same, 0, own - wanted))
    size = np.linalg.norm(wanted[abs(wanted) < MASKED])
    return float(np.nan_to_num(apart / (size or 1), nan=inf, posinf=inf))


@dataclass(frozen=True)
class Losses:
    table: Array
    """There is a row for each sample, and a column for each output, or one for a user's metric."""

    @classmethod
    def of(cls, rows: Sequence[Sequence[float]]) -> "Losses":
        return cls(np.array(rows, float))

    @property
    def mean(self) -> float:
        """Return the worst output's mean."""
        return float(self.table.mean(0).max())

    @property
    def upper(self) -> float:
        """Return what the mean over other samples is unlikely to pass."""
        count = len(self.table)
        if count < 2 or self.mean == inf:
            return self.mean * (1 + _MARGIN_OF_ONE_SAMPLE)
        margins = _STANDARD_ERRORS * self.table.std(0, ddof=1) / count**0.5
        return float((self.table.mean(0) * (1 + _DRIFT) + margins).max())


def losses_of(outputs: list[Array], expected: list[Array], metric: Metric | None) -> list[float]:
    """A metric's loss is how far it is from its score for the expected outputs themselves, so it
    may count agreement or error."""
    if not metric:
        return list(map(relative_l2, outputs, expected))
    scores = metric(outputs, expected), metric(expected, expected)
    try:
        own, perfect = map(float, scores)
    except (TypeError, ValueError):
        raise ProfilerError(f"metric must return a number, not {quoted(scores[0])}.") from None
    if not np.isfinite(perfect):
        raise ProfilerError(f"metric must score the expected outputs finitely, not as {perfect}.")
    return [abs(own - perfect) if np.isfinite(own) else inf]
