"""Integer arithmetic and casts.

IREE takes unsigned integers for signed ones, and a module holds them as such. So an op whose
result depends on the sign is computed in a wider signed type, and a cast between two types of one
width keeps the bits.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import DataType, Value

from ..known import TYPES, UNSIGNED
from ..writer import INT32, INT64, UnsupportedError, Writer, array_of, dtype_of, rule
from .empty import is_empty

UINT64 = DataType.UINT64
SIGNED_TWINS = {DataType.UINT16: DataType.INT16, DataType.UINT32: INT32, UINT64: INT64}
"""IREE has no such unsigned types. After the last rule, their values get these."""
_SIGN_BIT = -(2**63)
_ORDERING = "Less LessOrEqual Greater GreaterOrEqual Min Max Clip"
_SELECTING = "ArgMin ArgMax TopK ReduceMin ReduceMax"
_ACCUMULATING = "ReduceSum ReduceProd ReduceMean CumSum MatMul Range"
_COMPARING = ("Less", "Greater", "Arg")


def _wider(dtype: DataType) -> DataType:
    return INT64 if dtype.bitwidth > 16 else INT32


def _with_type(w: Writer, inputs: Sequence[Value], wide: DataType) -> list[Value]:
    """Write the node's op in another type, and cast its first result back."""
    dtype = dtype_of(inputs[0])
    first, *others = w.again(*(w.cast(x, wide) if x and x.dtype == dtype else x for x in inputs))
    return [first if w.node.op_type.startswith(_COMPARING) else w.cast(first, dtype), *others]


@rule(f"{_ORDERING} {_SELECTING}")
def order_of_uint64(w: Writer, *inputs: Value, **_: Any) -> list[Value] | None:
    """With their top bits flipped, they are in the same order as signed numbers."""
    if inputs[0].dtype != UINT64 or is_empty(inputs[0]):
        return None

    def flipped(x: Value) -> Value:
        return w.BitwiseXor(w.cast(x, INT64), _SIGN_BIT)

    first, *others = w.again(*(flipped(x) if x and x.dtype == UINT64 else x for x in inputs))
    is_comparison = w.node.op_type.startswith(_COMPARING)
    return [first if is_comparison else w.cast(flipped(first), UINT64), *others]


@rule("Div")
def quotient_of_uint64(w: Writer, a: Value, b: Value) -> Value | None:
    """Half of the dividend is a signed number, and gives the quotient to within one."""
    if a.dtype != UINT64:
        return None
    divisor = w.cast(b, INT64)
    estimate = w.Where(w.Less(divisor, 0), 0, _halved(w, a) / divisor * 2)
    quotient = w.cast(estimate, UINT64)
    return w.Where(w.Less(a - quotient * b, b), quotient, quotient + 1)


def _halved(w: Writer, x: Value) -> Value:
    return w.BitwiseAnd(_shifted(w, w.cast(x, INT64), 1, "RIGHT"), 2**63 - 1)


def _shifted(w: Writer, x: Value, count: Value | int, direction: str) -> Value:
    result = w.BitShift(x, count, direction=direction, is_final=True)
    result.type, result.shape = x.type, (x + count).shape  # Older opsets shift no signed type.
    return result


@rule("Abs Sign")
def unsigned_sign(w: Writer, x: Value) -> Value | None:
    if x.dtype not in UNSIGNED:
        return None
    return x if w.node.op_type == "Abs" else w.cast(w.Not(w.Equal(x, 0)), x.dtype)


@rule(f"Div {_ORDERING}")
def with_a_sign(w: Writer, *inputs: Value, **_: Any) -> list[Value] | None:
    dtype = inputs[0].dtype
    return _with_type(w, inputs, _wider(dtype)) if dtype in UNSIGNED else None


@rule(f"{_SELECTING} {_ACCUMULATING}")
def in_a_whole_word(w: Writer, *inputs: Value, **_: Any) -> list[Value] | None:
    dtype = dtype_of(inputs[0])
    if dtype not in TYPES or dtype.is_floating_point() or dtype in (INT32, INT64):
        return None
    if is_empty(inputs[0]):
        return None
    return _with_type(w, inputs, _wider(dtype))


@rule("ScatterElements ScatterND")
def unsigned_scatter(w: Writer, *inputs: Value, reduction: str = "none", **_: Any) -> Any:
    if reduction not in ("min", "max") or (dtype := inputs[0].dtype) not in UNSIGNED:
        return None
    return order_of_uint64(w, *inputs) or _with_type(w, inputs, _wider(dtype))


@rule("Mod")
def integer_remainder(w: Writer, a: Value, b: Value, *, fmod: int = 0) -> Value | None:
    if not dtype_of(a).is_integer():
        return None
    if a.dtype in UNSIGNED:
        return a - a / b * b
    divisor = w.Where(w.Equal(b, -1), 1, b)  # The lowest number over -1 would trap.
    rest: Value = a - a / divisor * divisor
    if fmod:
        return rest
    has_other_sign = w.And(w.Not(w.Equal(rest, 0)), w.Xor(w.Less(rest, 0), w.Less(b, 0)))
    return w.Where(has_other_sign, rest + b, rest)


@rule("BitShift")
def bit_shift(w: Writer, x: Value, count: Value, *, direction: str) -> Value:
    """A count that is negative, or not below the width, shifts all the bits out."""
    dtype, count = dtype_of(x), w.cast(count, INT64)
    steps = w.clamp(count, 0, dtype.bitwidth - 1)
    wide = w.cast(x, INT64)
    shifted, beyond = _shifted(w, wide, steps, direction), w.constant(0, INT64)
    if direction == "RIGHT" and dtype == UINT64:
        logical = _shifted(w, _halved(w, x), w.Max(steps - 1, 0), direction)
        shifted = w.Where(w.Equal(steps, 0), wide, logical)
    elif direction == "RIGHT" and dtype not in UNSIGNED:
        beyond = _shifted(w, wide, 63, direction)
    return w.cast(w.Where(w.Equal(steps, count), shifted, beyond), dtype)


@rule("Pow")
def integer_power(w: Writer, x: Value, exponent: Value) -> Value | None:
    """Multiply the squares that the exponent's bits select, which is exact as a float is not."""
    dtype = dtype_of(x)
    if dtype.is_floating_point():
        return None if exponent.dtype == dtype else w.Pow(x, w.cast(exponent, dtype))
    if dtype_of(exponent).is_floating_point():
        return w.cast(w.Pow(w.cast(x, DataType.DOUBLE), exponent), dtype)
    known, exponent = array_of(exponent), w.cast(exponent, INT64)
    # From the power of 64 on, every base overflows whose power does not follow from the lowest bit.
    bits = 6 if known is None else max(int(abs(known).max()).bit_length(), 1)
    power, square = w.constant(1, dtype), x
    for bit in range(min(bits, 6)):
        power = power * w.Where(w.Equal(w.BitwiseAnd(exponent, 1 << bit), 0), 1, square)
        square = square * square
    vanishes = w.Or(w.Less(exponent, 0), w.Greater(exponent, 63))
    return w.Where(w.And(vanishes, w.Not(w.Equal(w.Abs(x), 1))), 0, power)


@rule("CastLike")
def cast_like(w: Writer, x: Value, like: Value, **_: Any) -> Value:
    return w.cast(x, dtype_of(like))


@rule("BitCast")
def bit_cast(w: Writer, x: Value, *, to: int) -> Value:
    if x.dtype != to and not (dtype_of(x).is_integer() and DataType(to).is_integer()):
        raise UnsupportedError("only the bits of integers can be read as another type")
    return w.cast(x, DataType(to))


@rule("Cast")
def cast(w: Writer, x: Value, *, to: int, **_: Any) -> Value | None:
    source, target, array = dtype_of(x), DataType(to), array_of(x)
    if source == target:
        return x
    if target not in TYPES:
        return None
    if source not in TYPES:  # Constants of such a type, as weights in float8 are, can be widened.
        is_number = array is not None and source != DataType.STRING
        return w.constant(np.asarray(array).astype(target.numpy())) if is_number else None
    if target == DataType.BOOL:
        return w.Not(w.Equal(x, 0))
    if source == DataType.BOOL:
        return w.Where(x, w.constant(1, target), 0)
    if source in SIGNED_TWINS and (target.is_floating_point() or target.bitwidth > source.bitwidth):
        return _from_unsigned(w, x, target)
    if source.is_floating_point() and target in UNSIGNED:
        return _to_unsigned(w, x, target)
    return None


def _from_unsigned(w: Writer, x: Value, target: DataType) -> Value:
    source = dtype_of(x)
    signed = w.cast(w.cast(x, SIGNED_TWINS[source]), _wider(source))
    if source != UINT64:
        return w.cast(w.BitwiseAnd(signed, int(source.max)), target)
    half = w.BitwiseOr(_halved(w, x), w.BitwiseAnd(signed, 1))  # Its last bit still breaks ties.
    return w.Where(w.Less(signed, 0), w.cast(half, target) * 2, w.cast(signed, target))


def _to_unsigned(w: Writer, x: Value, target: DataType) -> Value:
    if target == UINT64:
        x = w.Where(w.Less(x, 2.0**63), x, x - 2.0**64)
    return w.cast(w.cast(x, _wider(target)), target)
