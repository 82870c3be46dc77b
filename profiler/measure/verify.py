"""Comparing a kernel's outputs with the expected ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Protocol

import numpy as np

from ..core.arrays import NUMPY_TYPES, Array
from ..operations.base import Operation
from ..operations.cases import Case

_MASKED = 1e30


class Workload(Protocol):
    """A workload makes its arrays in the worker, so that it is small enough to send there."""

    def inputs(self) -> list[Array]:
        """Make the inputs that kernels are timed on."""

    def weights(self) -> Sequence[int]:
        """List the inputs that are a model's weights, which come from memory, not a cache."""

    def cases(self) -> list[Case]:
        """Make the cases that kernels are verified on."""


@dataclass(frozen=True)
class OperationWorkload:
    operation: Operation
    typical: Sequence[Mapping[str, int]] = ()
    """Dynamic shapes are timed at these sizes, or else at some spread across their ranges."""

    def inputs(self) -> list[Array]:
        return self.operation.sample_arguments()

    @property
    def timed(self) -> list[Operation]:
        return [self.operation.at(s) for s in self.typical or self.operation.spread_sizes()]

    def calls(self) -> list[list[Array]]:
        """Make the inputs for each timed size. All sizes share the constant operands."""
        whole = self.inputs()
        return [
            [
                array[tuple(map(slice, own.shape))]
                for array, own in zip(whole, each.arguments, strict=True)
            ]
            for each in self.timed
        ]

    def weights(self) -> list[int]:
        return [place for place, each in enumerate(self.operation.inputs) if each.is_constant]

    def cases(self) -> list[Case]:
        return self.operation.cases_in_range() if self.operation.ranges else self.operation.cases()


def calls_of(workload: Workload) -> list[list[Array]]:
    """List the inputs of each timed call. A workload's time is the geometric mean over them."""
    return getattr(workload, "calls", lambda: [workload.inputs()])()


def widened(array: Array) -> Array:
    is_half = array.dtype in (NUMPY_TYPES["f16"], NUMPY_TYPES["bf16"])
    is_byte = array.dtype in (NUMPY_TYPES["i8"], NUMPY_TYPES["ui8"])
    return array.astype(np.float32) if is_half else array.astype(np.int16) if is_byte else array


def _bound(case: Case, expected: Array) -> Array | float:
    if not case.relative or expected.dtype.kind != "f":
        return case.steps or case.tolerance
    sizes = abs(expected)
    # Zeros and the huge values that masks leave say nothing of the scale that was computed at.
    sample = sizes.ravel()[:: max(1, sizes.size // 100_003)]
    sample = sample[(sample > 0) & (sample < _MASKED)]
    typical = float(np.percentile(sample, 90)) if sample.size else 0.0
    bound: Array = case.tolerance + case.relative * (sizes + typical)
    return bound


def distance(actual: Array, expected: Array) -> float:
    """Return the root-mean-square error, relative to the size of the expected output.

    It is taken over all elements, and also over each slice at a quarter of the weight, so that one
    wrong channel shows. The largest of these counts.
    """
    wanted = expected.astype(np.float64)
    with np.errstate(invalid="ignore"):
        squares = np.where(actual == expected, 0, actual.astype(np.float64) - wanted) ** 2
    if not squares.any():
        return 0.0
    axes = set(range(squares.ndim))
    slices = [squares.mean(tuple(axes - {axis})).max() / 16 for axis in axes]
    size = np.square(wanted[abs(wanted) < _MASKED]).mean() or 1.0
    return float(np.sqrt(np.max([squares.mean(), *slices]) / size))


def mismatch(case: Case, outputs: Sequence[Array]) -> str:
    """Say what is wrong with the outputs, or return an empty string if nothing is."""
    shapes = [[array.shape for array in arrays] for arrays in (outputs, case.expected)]
    if shapes[0] != shapes[1]:
        return f"the results have shapes {shapes[0]}, not {shapes[1]}"
    for place, (output, expected) in enumerate(zip(outputs, case.expected, strict=True)):
        if expected.dtype.kind in "ub" and output.itemsize == expected.itemsize:
            output = output.view(expected.dtype)  # IREE's integers have no sign.
        if case.spread:
            if not (apart := distance(output, expected)) <= case.spread[place]:
                return (
                    f"on {case.label}, output {place} is off by {apart:.2%} of its size, and "
                    f"flipped roundings explain {case.spread[place]:.2%}"
                )
            continue
        with np.errstate(invalid="ignore", over="ignore"):
            actual, expected = widened(output), widened(expected)
            bound = _bound(case, expected)
            right = np.asarray(actual == expected)  # Both tests are false for a NaN.
            if np.any(bound):
                right |= (abs(actual - expected) <= bound) & np.isfinite(bound)
            if case.relative and expected.dtype.kind == "f":
                right |= np.isnan(actual) & np.isnan(expected)
        if right.size - np.count_nonzero(right) > ceil(case.flips * right.size):
            where = tuple(map(int, np.unravel_index(np.argmin(right), right.shape)))
            margin = np.broadcast_to(bound, right.shape)[where]
            allowed = f" ± {margin:.2g}" if np.any(bound) else ""
            return (
                f"on {case.label}, {right.size - np.count_nonzero(right):,} of {right.size:,} "
                f"elements are wrong; {list(where)} is {actual[where]}, "
                f"not {expected[where]}{allowed}"
            )
    return ""
