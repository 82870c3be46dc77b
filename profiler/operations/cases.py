"""Inputs that a kernel is verified on, with the results that they should give."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.arrays import NUMPY_TYPES, Array
from ..core.elements import is_float


@dataclass(frozen=True)
class Case:
    label: str
    inputs: Sequence[Array]
    expected: Sequence[Array]
    tolerance: float = 0.0
    """An element may have an absolute error of this much."""
    relative: float = 0.0
    """A float may also be off by this share of its own size and its output's typical one. Then it
    may be a NaN or infinite where that is expected."""
    steps: int = 0
    """An integer that was rounded from a float may be off by this many."""
    sum_size: float = 0.0
    """A recipe's own error bound is a share of this, the typical size of a product's sums."""
    spread: Sequence[float] = ()
    """Each output of a quantised model may be this far off, as `distance` measures it."""
    flips: float = 0.0
    """This share of the elements may be on the other side of a step function."""
    is_consumed: bool = False
    """The function may write to its arguments' buffers, so each call needs new ones."""


def random_array(random: np.random.Generator, shape: Sequence[int], element: str) -> Array:
    """Floats are uniform in (-1, 1), and integers over their whole range."""
    dtype = NUMPY_TYPES[element]
    if element == "i1":
        return np.asarray(random.random(shape) < 0.7)
    if not is_float(element):
        return np.asarray(
            random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
        )
    unit = random.random(shape, np.float64 if element == "f64" else np.float32)
    floats: Array = np.asarray(2 * unit - 1, dtype)
    return (floats.view(np.int32) & -(1 << 13)).view(dtype) if element == "tf32" else floats
