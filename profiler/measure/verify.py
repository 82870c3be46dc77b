"""Comparing a kernel's outputs with the expected ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from .arrays import Array


@dataclass(frozen=True)
class Case:
    label: str
    inputs: Sequence[Array]
    expected: Sequence[Array]
    tolerance: float = 0.0
    """The largest absolute error that an element may have."""


class Workload(Protocol):
    """Small enough to send to the worker, which calls these."""

    def inputs(self) -> list[Array]:
        """What kernels are timed on."""

    def cases(self) -> list[Case]:
        """What kernels are verified on."""

    def numpy_rival(self) -> Callable[[], object]:
        """The same work, done by numpy."""


def mismatch(case: Case, outputs: Sequence[Array]) -> str:
    """What is wrong with the outputs; empty when nothing is."""
    shapes = [[array.shape for array in arrays] for arrays in (outputs, case.expected)]
    if shapes[0] != shapes[1]:
        return f"the results have shapes {shapes[0]}, not {shapes[1]}"
    for output, expected in zip(outputs, case.expected, strict=True):
        with np.errstate(invalid="ignore", over="ignore"):
            actual = output.astype(np.float32) if output.dtype.itemsize == 2 else output
            # Both forms are false for a NaN.
            right = (
                abs(actual - expected) <= case.tolerance if case.tolerance else actual == expected
            )
        if not right.all():
            where = tuple(map(int, np.unravel_index(np.argmin(right), right.shape)))
            allowed = f" ± {case.tolerance:.2g}" if case.tolerance else ""
            return (
                f"on {case.label}, {right.size - np.count_nonzero(right):,} of {right.size:,} "
                f"elements are wrong; {list(where)} is {actual[where]}, "
                f"not {expected[where]}{allowed}"
            )
    return ""
