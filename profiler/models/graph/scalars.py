"""The scalar ops of linalg's bodies, in numpy."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from ...core.arrays import NUMPY_TYPES, Array
from ...core.elements import is_float
from ...emitters.epilogue import CONSTANT


def dtype_of(element: str) -> np.dtype[Any]:
    if element == "i4":  # With its sign extended.
        return np.dtype(np.int8)
    if element != "index" and element not in NUMPY_TYPES:
        raise NotImplementedError(element)
    return NUMPY_TYPES.get(element, np.dtype(np.int64))


def scalar_of(literal: str, element: str) -> Array:
    dtype = dtype_of(element)
    if literal.startswith("0x"):
        return np.array(int(literal, 16), f"u{dtype.itemsize}").view(dtype)
    if literal in ("true", "false"):
        return np.array(literal == "true")
    return np.array(float(literal) if is_float(element) else int(literal)).astype(dtype)


def _unsigned(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def _signed(x: Array) -> Array:
    return -x.astype(np.int8) if x.dtype == bool else x


def _erf(x: Array) -> Array:
    """Interpolate a table, to within 1e-7. Python's own erf is too slow for large tensors."""
    if x.dtype == np.float64:
        return np.asarray(np.vectorize(math.erf, [float])(x))
    return np.asarray(np.interp(x, _ERF_POINTS, _erf_table()))


_ERF_POINTS = np.linspace(-5, 5, 1 << 15 | 1)


@cache
def _erf_table() -> Array:
    return _erf(_ERF_POINTS)


_OPS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("addf", "addi"), np.add),
    **dict.fromkeys(("subf", "subi"), np.subtract),
    **dict.fromkeys(("mulf", "muli"), np.multiply),
    **dict.fromkeys(("maximumf", "maxsi"), np.maximum),
    **dict.fromkeys(("minimumf", "minsi"), np.minimum),
    **dict.fromkeys(("powf", "fpowi"), lambda x, y: np.power(x, y.astype(x.dtype))),
    **dict.fromkeys(("extf", "truncf", "fptosi", "index_cast"), np.asarray),
    **dict.fromkeys(("extsi", "sitofp"), _signed),
    **dict.fromkeys(("extui", "uitofp"), _unsigned),
    **{
        name: getattr(np, name)
        for name in [
            "ceil",
            "exp",
            "exp2",
            "expm1",
            "floor",
            "log",
            "log1p",
            "sqrt",
            "tanh",
            "sin",
            "cos",
        ]
    },
    "divf": np.divide,
    "maxnumf": np.fmax,
    "minnumf": np.fmin,
    "negf": np.negative,
    "absf": np.abs,
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "shli": np.left_shift,
    "shrsi": np.right_shift,
    "shrui": lambda x, y: _unsigned(x) >> _unsigned(y),
    "select": np.where,
    "erf": _erf,
    "fma": lambda x, y, z: x.astype(np.float64) * y + z,
    "round": lambda x: np.copysign(np.floor(abs(x.astype(np.float64)) + 0.5), x),
    "roundeven": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fptoui": lambda x: x.astype(np.int64),
}
REDUCERS: dict[str, np.ufunc] = {
    **dict.fromkeys(("arith.addf", "arith.addi"), np.add),
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "arith.ori": np.bitwise_or,
}
_COMPARISONS = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}


def apply_scalar_op(
    name: str, arguments: Sequence[Array], element: str, attribute: str = ""
) -> Array:
    """Apply an arith or math op elementwise. An unknown one raises `NotImplementedError`."""
    short = name.partition(".")[2]
    if name == CONSTANT:
        return scalar_of(attribute, element)
    with np.errstate(all="ignore"):
        if short in ("cmpi", "cmpf"):
            return _compare(attribute, *arguments, is_float_comparison=short == "cmpf")
        if short == "trunci":
            return np.asarray(arguments[0] & 1 if element == "i1" else arguments[0]).astype(
                dtype_of(element)
            )
        if short not in _OPS:
            raise NotImplementedError(name)
        return np.asarray(_OPS[short](*arguments)).astype(dtype_of(element), copy=False)


def _compare(predicate: str, left: Array, right: Array, *, is_float_comparison: bool) -> Array:
    if not is_float_comparison:
        cast = _unsigned if predicate.startswith("u") else np.asarray
        return np.asarray(_COMPARISONS[predicate[-2:]](cast(left), cast(right)))
    is_unordered = np.isnan(left) | np.isnan(right)
    if predicate in ("ord", "uno"):
        return np.asarray(is_unordered == (predicate == "uno"))
    if predicate[1:] not in _COMPARISONS:
        raise NotImplementedError(predicate)
    return np.where(is_unordered, predicate[0] == "u", _COMPARISONS[predicate[1:]](left, right))
