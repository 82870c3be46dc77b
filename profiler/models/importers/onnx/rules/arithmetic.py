"""Elementwise ops on floats."""

from collections.abc import Sequence
from functools import reduce
from math import inf
from typing import Any

from onnx_ir import DataType, Value

from ..writer import FLOAT, Writer, array_of, dtype_of, rule


@rule("Sum Mean")
def total(w: Writer, *terms: Value) -> Value:
    result: Value = reduce(w.Add, terms)
    return result if w.node.op_type == "Sum" else result / len(terms)


@rule("Min Max")
def extreme_of_many(w: Writer, *operands: Value) -> Value | None:
    """IREE gives the first pair the shape of the whole result."""
    return None if len(operands) == 2 else reduce(getattr(w, w.node.op_type), operands)


@rule("Clip")
def clip(w: Writer, x: Value, low: Value | None = None, high: Value | None = None) -> Value | None:
    if low and high:
        return None
    dtype = dtype_of(x)
    return w.Clip(x, low or w.constant(dtype.min, dtype), high or w.constant(dtype.max, dtype))


@rule("Sign")
def sign(w: Writer, x: Value) -> Value:
    """IREE gives 0 for NaN."""
    return w.Where(w.Greater(x, 0), 1, w.Where(w.Less(x, 0), -1, x))


@rule("Mod")
def remainder(w: Writer, a: Value, b: Value, *, fmod: int = 0) -> Value:
    """With fmod, IREE subtracts a rounded product, which is wrong once the quotient is large."""
    rest = w.Mod(w.Abs(a), w.Abs(b), is_final=True)
    if not fmod:
        wraps = w.And(w.Xor(w.Less(a, 0), w.Less(b, 0)), w.Greater(rest, 0))
        rest = w.Where(wraps, w.Abs(b) - rest, rest)
    return w.Where(w.Less(a if fmod else b, 0), -rest, rest)


@rule("IsInf")
def is_infinite(
    w: Writer, x: Value, *, detect_negative: int = 1, detect_positive: int = 1
) -> Value:
    tests = [w.Equal(x, end) for end, on in ((-inf, detect_negative), (inf, detect_positive)) if on]
    return reduce(w.Or, tests) if tests else w.full(w.Shape(x), 0, DataType.BOOL)


@rule("Softplus")
def softplus(w: Writer, x: Value) -> Value:
    """IREE's exponential overflows."""
    return w.Relu(x) + w.Log1p(w.Exp(-w.Abs(x)))


@rule("Elu Selu Celu")
def exponential_unit(w: Writer, x: Value, **given: float) -> Value:
    op = w.node.op_type
    alpha = given.get("alpha", 1.6732631921768188 if op == "Selu" else 1.0)
    below = w.Expm1(x / alpha if op == "Celu" else x) * alpha
    result = w.Where(w.Greater(x, 0), x, below)
    return result * given.get("gamma", 1.0507010221481323) if op == "Selu" else result


@rule("PRelu")
def prelu(w: Writer, x: Value, slope: Value) -> Value:
    """Floats are not compared, since a comparison would pass for a step function."""
    if dtype_of(x).is_integer():
        return w.Where(w.Less(x, 0), x * slope, x)
    return w.Max(x, 0) + w.Min(x, 0) * slope


@rule("Dropout")
def dropout(
    w: Writer, x: Value, ratio: Value | None = None, trains: Value | None = None, **_: Any
) -> Sequence[Value]:
    known = array_of(trains)
    if not trains or (known is not None and not known):
        return x, w.full(w.Shape(x), 1, DataType.BOOL)
    share = w.Where(trains, w.cast(ratio, FLOAT) if ratio else w.constant(0.5, FLOAT), 0)
    kept = w.GreaterOrEqual(w.RandomUniformLike(x, dtype=int(FLOAT)), share)
    return w.Where(kept, x / w.cast(1 - share, dtype_of(x)), 0), kept
