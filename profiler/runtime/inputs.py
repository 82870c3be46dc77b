"""Checking a call's arrays against a function's inputs, and converting them to its types."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .description import DescribedTensor
from .elements import FLOAT_ELEMENTS, NUMPY_TYPES, Array
from .errors import ProfilerError, unknown

Ranges = Mapping[str, tuple[int, int]]


def in_order(names: Sequence[str], arrays: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """Merge positional and named arguments into one list, in the order of `names`."""
    for name in named:
        if name not in names:
            raise unknown("input", name, names)
    if len(arrays) > len(names) or sorted(named) != sorted(names[len(arrays) :]):
        raise ProfilerError(f"it takes each of these once: {', '.join(names) or 'nothing'}.")
    return [*arrays, *(named[name] for name in names[len(arrays) :])]


def checked(inputs: Sequence[DescribedTensor], ranges: Ranges, given: Sequence[Any]) -> list[Array]:
    """Return each argument as an array of its input's type, or refuse it by name."""
    sizes: dict[str, int] = {}
    arrays = []
    for wanted, value in zip(inputs, given, strict=True):
        array = np.asarray(value)
        fits = _has_shape(array, wanted.shape, ranges, sizes)
        if not fits or (result := converted(array, wanted.element)) is None:
            raise ProfilerError(
                f"its input {wanted.name} is {NUMPY_TYPES[wanted.element]} of shape "
                f"{_shape_label(wanted.shape, ranges)}, and was given {array.dtype} of shape "
                f"{array.shape}."
            )
        arrays.append(result)
    return arrays


def converted(array: Array, element: str) -> Array | None:
    """Convert an array to an element type. Floats are rounded, and integers must stay exact."""
    dtype = NUMPY_TYPES[element]
    if array.dtype.kind == "V" and array.itemsize == 2 and element == "bf16":
        array = array.view(dtype)  # An .npz file forgets this type.
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "biuf":
        return None
    with np.errstate(invalid="ignore"):
        result = array.astype(dtype)
    return result if element in FLOAT_ELEMENTS or (result == array).all() else None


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
