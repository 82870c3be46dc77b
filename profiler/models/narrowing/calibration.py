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
# A channel that the samples leave nearly still may move on other inputs.
_LEAST_SHARE_OF_TYPICAL = 0.25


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
        return cls(rows[picked], rows.min(0), rows.max(0))


def calibrated(group: Products, seen: Sequence[Observation]) -> Calibration | None:
    """Return the calibration that leaves the least noise in the group's results."""
    rows = np.concatenate([each.rows for each in seen]).astype(np.float64)
    low = np.min([each.low for each in seen], 0).clip(max=0)
    high = np.max([each.high for each in seen], 0).clip(min=0)
    if not np.isfinite([low, high]).all() or not (high - low).any():
        return None
    centres, variances = rows.mean(0), rows.var(0)
    is_fixed = isinstance(group.first, Conv)
    weights = [_some_columns(each.weights) for each in group.members]
    energies = sum(np.square(each, dtype=float).sum((0, 3)).T.ravel() for each in weights)
    sizes = _floored(high - low if is_fixed else np.sqrt(variances))
    strengths = _floored(np.sqrt(energies))

    def span(factors: Array) -> float:
        """Return the range that the steps cover, as a root mean square over rows."""
        if is_fixed:
            return float((high * factors).max() - (low * factors).min())
        return float(np.sqrt(np.square(np.ptp((rows - centres) * factors, axis=1)).mean()))

    def noise(factors: Array) -> float:
        total = (span(factors) / STEPS) ** 2 * (energies / factors**2).sum()
        for each in weights:
            steps = abs(each / by_channel(factors, each)).max((0, 1)) / WEIGHT_STEPS
            terms = len(each) * by_channel(variances * factors**2, each).sum((0, 1))
            total += (steps**2 * terms).sum()
        return float(total)

    factors = min((strengths**b / sizes**a for a, b in _POWERS), key=noise)
    zero = None
    if is_fixed:
        factors = factors * STEPS / span(factors)
        zero = round(-(low * factors).min())
    return Calibration(centres.astype(np.float32), factors.astype(np.float32), zero)


def by_channel(values: Array, weights: Array) -> Array:
    """Shape a value for each channel to broadcast against a member's weights."""
    return values.reshape(weights.shape[2], -1).T[None, :, :, None]


def _some_columns(weights: Array) -> Array:
    return np.ascontiguousarray(weights[..., :: weights.shape[-1] // _MOST_COLUMNS + 1])


def _floored(sizes: Array) -> Array:
    """Return sizes in units of the typical one."""
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 1
    return np.asarray(np.maximum(sizes / typical, _LEAST_SHARE_OF_TYPICAL))
