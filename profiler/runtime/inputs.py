"""Checking a call's arrays against a function's inputs, and converting them to its types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .description import DescribedInput
from .elements import FLOAT_ELEMENTS, NUMPY_TYPES, Array
from .errors import ProfilerError, summary_of, unknown

Ranges = Mapping[str, tuple[int, int]]
_LARGEST_EXACT_FLOAT = 2**53


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output of a model has a name, a shape and a type."""

    name: str
    shape: tuple[int | str | None, ...] | None
    """A dynamic dimension is its name, or None. The shape is None for an older folder's output."""
    dtype: np.dtype[Any] | None
    """The type is None for an element type that numpy does not have."""


def in_order(names: Sequence[str], arrays: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """Merge positional and named arguments into one list, in the order of `names`."""
    for name in named:
        if name not in names:
            raise unknown("input", name, names)
    if len(arrays) > len(names) or sorted(named) != sorted(names[len(arrays) :]):
        missing = ", ".join(name for name in names[len(arrays) :] if name not in named)
        raise ProfilerError(
            f"it takes each of these once: {', '.join(names) or 'nothing'}."
            + (f" Missing: {missing}." if missing else "")
        )
    return [*arrays, *(named[name] for name in names[len(arrays) :])]


def checked(
    inputs: Sequence[DescribedInput],
    ranges: Ranges,
    given: Sequence[Any],
    sizes: dict[str, int] | None = None,
) -> list[Array]:
    """Return each argument as an array of its input's type, or refuse it by name.

    `sizes` has the sizes that some dimensions must have, and collects those of the others.
    """
    sizes = {} if sizes is None else sizes
    arrays = []
    for wanted, value in zip(inputs, given, strict=True):
        array = as_array(wanted.name, value)
        if wanted.element not in NUMPY_TYPES:
            raise ProfilerError(f"its input {wanted.name} is {wanted.element}, which numpy lacks.")
        fits = _has_shape(array, wanted.shape, ranges, sizes)
        result = converted(array, wanted.element) if fits else None
        if result is None or (wanted.element not in FLOAT_ELEMENTS and _was_rounded(value, array)):
            is_inexact = fits and array.dtype.kind in "iuf"
            raise ProfilerError(
                f"its input {wanted.name} is {NUMPY_TYPES[wanted.element]} of shape "
                f"{_shape_label(wanted.shape, ranges)}, and was given {array.dtype} of shape "
                f"{array.shape}{', with a value that it cannot hold' if is_inexact else ''}."
            )
        arrays.append(result)
    return arrays


def as_array(name: str, value: Any) -> Array:
    try:
        return np.asarray(value)
    except (ValueError, TypeError) as error:
        raise ProfilerError(f"its input {name} is not an array ({summary_of(error)}).") from None


def converted(array: Array, element: str) -> Array | None:
    """Convert an array to an element type. Floats are rounded, and integers must stay exact."""
    dtype = NUMPY_TYPES[element]
    if array.dtype == np.dtype("V2") and element == "bf16":
        array = array.view(dtype)  # An .npz file forgets this type.
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "biuf":
        return None
    if element in FLOAT_ELEMENTS or _holds_exactly(dtype, array):
        return array.astype(dtype)
    return None


def _holds_exactly(dtype: np.dtype[Any], array: Array) -> bool:
    if not array.size:
        return True
    if array.dtype.kind == "f" and not (np.isfinite(array) & (array == np.trunc(array))).all():
        return False
    # Python's integers compare exactly, where numpy would round both sides to floats.
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= int(array.min()) and int(array.max()) <= high


def _was_rounded(value: Any, array: Array) -> bool:
    """A list that mixes integers and floats becomes floats, which round the largest integers."""
    is_mixed = isinstance(value, list | tuple) and array.dtype == np.float64
    return is_mixed and bool((abs(array) >= _LARGEST_EXACT_FLOAT).any())


def _has_shape(
    array: Array, shape: Sequence[int | str], ranges: Ranges, sizes: dict[str, int]
) -> bool:
    """Dimensions that share a name must be equal, so `sizes` collects those seen so far."""
    if array.ndim != len(shape):
        return False
    for size, actual in zip(shape, array.shape, strict=True):
        if isinstance(size, str):
            low, high = ranges[size]
            if not low <= actual <= high or sizes.setdefault(size, actual) != actual:
                return False
        elif size != actual:
            return False
    return True


def _shape_label(shape: Sequence[int | str], ranges: Ranges) -> str:
    sizes = ["{}..{}".format(*ranges[s]) if isinstance(s, str) else str(s) for s in shape]
    return f"({sizes[0]},)" if len(sizes) == 1 else f"({', '.join(sizes)})"
