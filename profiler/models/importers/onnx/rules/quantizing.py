"""Converting between floats and quantised integers. IREE lowers these ops wrongly or not at all."""

from math import gcd
from typing import Any

import numpy as np
from onnx_ir import DataType, Value

from .....core.arrays import Array
from ..writer import UnsupportedError, Writer, array_of, dtype_of, rank_of, rule

MICROSOFT = "com.microsoft"
CURE = "Quantise the model in another way"
NIBBLES = {DataType.INT4: DataType.INT8, DataType.UINT4: DataType.UINT8}
"""4-bit values are held in bytes."""
_HELD_IN = NIBBLES | dict.fromkeys((DataType.INT16, DataType.UINT16), DataType.INT32)
_SHORTEST_BLOCK = 16


def _along(w: Writer, parameter: Value, x: Value, axis: int) -> Value:
    """Shapes a parameter that has a value for each index along an axis to broadcast against `x`."""
    array = array_of(parameter)
    if array is not None and array.size == 1:
        return w.constant(array.reshape(()))
    if rank_of(parameter) != 1:
        return parameter
    later_axes = -axis - 1 if axis < 0 else rank_of(x) - axis - 1
    return w.reshape(parameter, -1, *[1] * later_axes)


def centred(w: Writer, x: Value, zero: Value | None, dtype: DataType, axis: int) -> Value:
    """Returns `x` less its zero point."""
    array = array_of(zero)
    if not zero or (array is not None and not array.any()):
        return w.cast(x, dtype)
    return w.cast(x, dtype) - w.cast(_along(w, zero, x, axis), dtype)


def dequantized(w: Writer, x: Value, scale: Value, zero: Value | None, axis: int = 1) -> Value:
    return centred(w, x, zero, dtype_of(scale), axis) * _along(w, scale, x, axis)


def quantized(
    w: Writer, x: Value, scale: Value, zero: Value | None, axis: int = 1, to: int = 0
) -> Value:
    dtype = DataType(to or (dtype_of(zero) if zero else DataType.UINT8))
    if not dtype.is_integer() or dtype.bitwidth not in (4, 8, 16):
        raise UnsupportedError(f"its type is not an integer of 4, 8 or 16 bits. {CURE}")
    steps = w.Round(x / _along(w, scale, x, axis))
    if zero:
        steps += w.cast(_along(w, zero, x, axis), dtype_of(scale))
    clamped = w.Min(w.Max(steps, int(dtype.min)), int(dtype.max))
    return w.cast(w.cast(clamped, DataType.INT32), _HELD_IN.get(dtype, dtype))


def dequantized_blocks(
    w: Writer, x: Array, scale: Array, zero: Array | None, axis: int, block: int
) -> Value:
    """Dequantises constants that have a scale for each block along an axis."""
    axis %= x.ndim
    length = x.shape[axis]
    if (common := gcd(length, block)) >= _SHORTEST_BLOCK:  # Then the last block is whole too.
        places = np.arange(0, length, common) // block
        scale = scale.take(places, axis)
        zero = None if zero is None else zero.take(places, axis)
        block = common
    margins = [(0, scale.shape[axis] * block - length if a == axis else 0) for a in range(x.ndim)]
    padded = np.pad(x, margins)
    blocks = w.constant(padded.reshape(*x.shape[:axis], -1, block, *x.shape[axis + 1 :]))
    zeros = None
    if zero is not None:
        is_uniform = zero.min() == zero.max()
        zeros = w.constant(zero.flat[0] if is_uniform else np.expand_dims(zero, axis + 1))
    scales = w.constant(np.expand_dims(scale, axis + 1))
    whole = w.reshape(dequantized(w, blocks, scales, zeros), *padded.shape)
    return whole if padded.shape == x.shape else w.part(whole, 0, length, axis)


@rule("DequantizeLinear")
@rule("DequantizeLinear", MICROSOFT)
def dequantize_linear(
    w: Writer,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    **_: Any,
) -> Value:
    if not block_size:
        return dequantized(w, x, scale, zero, axis)
    weights, scales, zeros = map(array_of, (x, scale, zero))
    if weights is None or scales is None or (zero and zeros is None):
        raise UnsupportedError(f"its blocks are not constants. {CURE}")
    return dequantized_blocks(w, weights, scales, zeros, axis, block_size)


@rule("QuantizeLinear")
@rule("QuantizeLinear", MICROSOFT)
def quantize_linear(
    w: Writer,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    **_: Any,
) -> Value:
    if block_size:
        raise UnsupportedError(f"it quantises in blocks. {CURE}")
    return quantized(w, x, scale, zero, axis, output_dtype)


@rule("DynamicQuantizeLinear")
def dynamic_quantize_linear(w: Writer, x: Value) -> list[Value]:
    flat = w.reshape(x, -1)  # IREE reduces one axis at a time.
    low, high = (w.write(op, w.reduce(f"Reduce{op}", flat, keepdims=0), 0) for op in ("Min", "Max"))
    scale = w.Where(w.Equal(low, high), 1, (high - low) / 255)
    zero = w.cast(w.Round(w.Min(w.Max(0 - low / scale, 0), 255)), DataType.UINT8)
    return [quantized(w, x, scale, zero), scale, zero]
