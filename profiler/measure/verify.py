"""Comparing a kernel's outputs with the expected ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..core.arrays import NUMPY_TYPES, Array
from ..operations.base import Operation
from ..operations.cases import Case

_MASKED = 1e30


class Workload(Protocol):
    """Small enough to send to the worker, which calls these."""

    def inputs(self) -> list[Array]:
        """What kernels are timed on."""

    def weights(self) -> Sequence[int]:
        """Which inputs are a model's weights, which come from memory and not from a cache."""

    def cases(self) -> list[Case]:
        """What kernels are verified on."""


@dataclass(frozen=True)
class OperationWorkload:
    operation: Operation

    def inputs(self) -> list[Array]:
        return self.operation.sample_arguments()

    def weights(self) -> list[int]:
        return [place for place, each in enumerate(self.operation.inputs) if each.is_constant]

    def cases(self) -> list[Case]:
        return self.operation.cases()


def widened(array: Array) -> Array:
    is_half = array.dtype in (NUMPY_TYPES["f16"], NUMPY_TYPES["bf16"])
    return array.astype(np.float32) if is_half else array


def _bound(case: Case, expected: Array) -> Array | float:
    if not case.relative or expected.dtype.kind != "f":
        return case.tolerance
    sizes = abs(expected)
    # Zeros and the huge values that masks leave say nothing of the scale that was computed at.
    sample = sizes.ravel()[:: max(1, sizes.size // 100_003)]
    sample = sample[(sample > 0) & (sample < _MASKED)]
    typical = float(np.percentile(sample, 90)) if sample.size else 0.0
    bound: Array = case.tolerance + case.relative * (sizes + typical)
    return bound


def mismatch(case: Case, outputs: Sequence[Array]) -> str:
    """What is wrong with the outputs; empty when nothing is."""
    shapes = [[array.shape for array in arrays] for arrays in (outputs, case.expected)]
    if shapes[0] != shapes[1]:
        return f"the results have shapes {shapes[0]}, not {shapes[1]}"
    for output, expected in zip(outputs, case.expected, strict=True):
        with np.errstate(invalid="ignore", over="ignore"):
            actual, expected = widened(output), widened(expected)
            bound = _bound(case, expected)
            right = np.asarray(actual == expected)  # Both tests are false for a NaN.
            if np.any(bound):
                right |= (abs(actual - expected) <= bound) & np.isfinite(bound)
            if case.relative and expected.dtype.kind == "f":
                right |= np.isnan(actual) & np.isnan(expected)
        if not right.all():
            where = tuple(map(int, np.unravel_index(np.argmin(right), right.shape)))
            allowed = f" ± {np.broadcast_to(bound, right.shape)[where]:.2g}" * bool(np.any(bound))
            return (
                f"on {case.label}, {right.size - np.count_nonzero(right):,} of {right.size:,} "
                f"elements are wrong; {list(where)} is {actual[where]}, "
                f"not {expected[where]}{allowed}"
            )
    return ""
