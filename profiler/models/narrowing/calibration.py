"""Fitting the rounding of an activation to the values that it takes on samples.

A few channels often hold values far larger than the rest, and would leave those few of the 256
steps. Scaling them down moves that difficulty into the weights (Xiao et al., SmoothQuant, 2023).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...core.arrays import Array
from ...operations.conv import Conv
from ..planning.precision import Calibration
from .groups import Products

STEPS, WEIGHT_STEPS = 255, 127
_ROWS_A_SAMPLE, _MOST_COLUMNS = 96, 256
# Each is the power of an activation's size, and of its weights', that a channel is divided by.
_POWERS = ((0, 0), (0.25, 0.25), (0.35, 0.65), (0.5, 0.5), (0.65, 0.35), (0.5, 0), (0.8, 0.2))
# A channel that the samples leave nearly still may move on other inputs. In a fixed range it would
# then be clamped, so there none counts as smaller than the typical one.
_LEAST_SIZE, _LEAST_SIZE_IF_FIXED = 0.25, 1.0
_TIMES_THE_EXCESS, _MOST_HEADROOM = 4, 4.0


@dataclass(frozen=True)
class Observation:
    """What is kept of one sample's activation."""

    rows: Array
    low: Array
    high: Array

    @classmethod
    def of(cls, activation: Array) -> "Observation":
        rows = activation.reshape(-1, activation.shape[-1])
        picked = np.random.default_rng(len(rows)).permutation(len(rows))[:_ROWS_A_SAMPLE]
        return cls(rows[picked], rows.min(0, initial=0), rows.max(0, initial=0))


def calibrated(group: Products, seen: Sequence[Observation]) -> Calibration | None:
    """Return the calibration that leaves the least noise in the group's results."""
    rows = np.concatenate([each.rows for each in seen]).astype(np.float64)
    low, high = _ends(seen)
    if not np.isfinite([low, high]).all() or not (high - low).any():
        return None
    centres, variances = rows.mean(0), rows.var(0)
    is_fixed = isinstance(group.first, Conv)
    weights = [_some_columns(each.weights) for each in group.members]
    energies = sum(np.square(each, dtype=float).sum((0, 3)).T.ravel() for each in weights)
    least = _LEAST_SIZE_IF_FIXED if is_fixed else _LEAST_SIZE
    sizes = _floored(high - low if is_fixed else np.sqrt(variances), least)
    strengths = _floored(np.sqrt(energies), least)

    def fit(own: float, theirs: float) -> tuple[Array, float]:
        """Return the factors, and the range that the steps cover, as a root mean square."""
        factors = strengths**theirs / sizes**own
        if is_fixed:
            return factors, _span(seen, factors) * _headroom(seen, strengths**theirs, own)
        return factors, float(np.sqrt(np.square(np.ptp((rows - centres) * factors, axis=1)).mean()))

    def noise(factors: Array, span: float) -> float:
        total = (span / STEPS) ** 2 * (energies / factors**2).sum()
        for each in weights:
            steps = abs(each / by_channel(factors, each)).max((0, 1)) / WEIGHT_STEPS
            terms = len(each) * by_channel(variances * factors**2, each).sum((0, 1))
            total += (steps**2 * terms).sum()
        return float(total)

    factors, span = min((fit(*powers) for powers in _POWERS), key=lambda pair: noise(*pair))
    zero = None
    if is_fixed:
        zero = round(-(low * factors).min() * STEPS / _span(seen, factors))
        factors = factors * STEPS / span
    return Calibration(centres.astype(np.float32), factors.astype(np.float32), zero)


def _ends(seen: Sequence[Observation]) -> tuple[Array, Array]:
    """Return each channel's least and greatest value, with 0 between them."""
    low, high = np.min([each.low for each in seen], 0), np.max([each.high for each in seen], 0)
    return low.clip(max=0), high.clip(min=0)


def _span(seen: Sequence[Observation], factors: Array) -> float:
    low, high = _ends(seen)
    return float((high * factors).max() - (low * factors).min())


def _headroom(seen: Sequence[Observation], strengths: Array, power: float) -> float:
    """Other inputs will pass the samples' range, and clamping costs far more than coarser steps.
    So leave several times the room that either half of the samples needs for the other."""
    middle, needed = len(seen) // 2, []
    for half in (seen[:middle], seen[middle:]) if middle else ():
        low, high = _ends(half)
        factors = strengths / _floored(high - low, _LEAST_SIZE_IF_FIXED) ** power
        needed.append(_span(seen, factors) / (_span(half, factors) or _span(seen, factors)))
    if not needed:
        return _MOST_HEADROOM / 2
    return min(1 + _TIMES_THE_EXCESS * (max(needed) - 1), _MOST_HEADROOM)


def by_channel(values: Array, weights: Array) -> Array:
    """Shape a value for each channel to broadcast against a member's weights."""
    return values.reshape(weights.shape[2], -1).T[None, :, :, None]


def _some_columns(weights: Array) -> Array:
    return np.ascontiguousarray(weights[..., :: weights.shape[-1] // _MOST_COLUMNS + 1])


def _floored(sizes: Array, least: float) -> Array:
    """Return sizes in units of the typical one."""
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 1
    return np.asarray(np.maximum(sizes / typical, least))
