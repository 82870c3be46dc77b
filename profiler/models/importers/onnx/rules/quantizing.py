"""Converting between floats and quantised integers. IREE lowers these ops wrongly or not at all."""

from math import gcd
from typing import Any

import numpy as np
from onnx_ir import DataType, Value

from .....core.arrays import Array
from ..writer import FLOAT, MICROSOFT, UnsupportedError, Writer, array_of, dtype_of, rank_of, rule

CURE = "Quantise the model in another way"
NIBBLES = {DataType.INT4: DataType.INT8, DataType.UINT4: DataType.UINT8}
"""4-bit values are held in bytes."""
_SHORTEST_BLOCK = 16


def _along(w: Writer, parameter: Value, x: Value, axis: int) -> Value:
    """Shape a parameter that has a value for each index along an axis to broadcast against `x`."""
    array = array_of(parameter)
    if array is not None and array.size == 1:
        return w.constant(array.reshape(()))
    if rank_of(parameter) != 1:
        return parameter
    return w.along(parameter, axis, max(rank_of(x), 1))


def centred(w: Writer, x: Value, zero: Value | None, dtype: DataType, axis: int) -> Value:
    """Return `x` less its zero point."""
    array = array_of(zero)
    if not zero or (array is not None and not array.any()):
        return w.cast(x, dtype)
    return w.cast(x, dtype) - w.cast(_along(w, zero, x, axis), dtype)


def dequantized(w: Writer, x: Value, scale: Value, zero: Value | None, axis: int = 1) -> Value:
    """A half holds every difference of two bytes, but not of wider integers."""
    dtype = dtype_of(scale)
    if dtype_of(x).bitwidth > 8 and dtype != FLOAT:
        return w.cast(dequantized(w, x, w.cast(scale, FLOAT), zero, axis), dtype)
    return centred(w, x, zero, dtype, axis) * _along(w, scale, x, axis)


def quantized(
    w: Writer, x: Value, scale: Value, zero: Value | None, axis: int = 1, to: int = 0
) -> Value:
    dtype = DataType(to or (dtype_of(zero) if zero else DataType.UINT8))
    if not dtype.is_integer() or dtype.bitwidth not in (4, 8, 16):
        raise UnsupportedError("its type is not an integer of 4, 8 or 16 bits", CURE)
    scale = w.cast(scale, FLOAT)  # As in ONNX Runtime. A half does not hold every step.
    steps = w.Round(w.cast(x, FLOAT) / _along(w, scale, x, axis))
    if zero:
        steps += w.cast(_along(w, zero, x, axis), FLOAT)
    clamped = w.Min(w.Max(steps, int(dtype.min)), int(dtype.max))
    return w.cast(w.cast(clamped, DataType.INT32), NIBBLES.get(dtype, dtype))


def dequantized_blocks(
    w: Writer, x: Array, scale: Array, zero: Array | None, axis: int, block: int
) -> Value:
    """Dequantise constants that have a scale for each block along an axis."""
    axis %= x.ndim
    length = x.shape[axis]
    if (common := gcd(length, block)) >= _SHORTEST_BLOCK:  # Then the last block is whole too.
        places = np.arange(0, length, common) // block
        scale = scale.take(places, axis)
        zero = None if zero is None else zero.take(places, axis)
        block = common
    margins = [(0, scale.shape[axis] * block - length if a == axis else 0) for a in range(x.ndim)]
    padded = np.pad(x, margins) if np.any(margins) else x
    blocks = w.constant(padded.reshape(*x.shape[:axis], -1, block, *x.shape[axis + 1 :]))
    zeros = None
    if zero is not None:
        is_uniform = zero.min() == zero.max()
        zeros = w.constant(zero.flat[0] if is_uniform else np.expand_dims(zero, axis + 1))
    scales = w.constant(np.expand_dims(scale, axis + 1))
    whole = w.reshape(dequantized(w, blocks, scales, zeros), *padded.shape)
    return whole if padded.shape == x.shape else w.part(whole, 0, length, axis)


def _for_each_element(w: Writer, x: Value, axis: int, block: int, *by_block: Value | None) -> Any:
    """Repeat the scale and the zero point of each block for its elements."""
    blocks = w.count_to(w.size(x, axis)) / block
    return [each and w.Gather(each, blocks, axis=axis) for each in by_block]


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
    output_dtype: int = 0,
) -> Value:
    dtype = DataType(output_dtype or dtype_of(scale))
    scale = scale if dtype == scale.dtype else w.cast(scale, FLOAT)
    weights, scales, zeros = map(array_of, (x, scale, zero))
    if (
        block_size
        and weights is not None
        and scales is not None
        and (not zero or zeros is not None)
    ):
        return w.cast(dequantized_blocks(w, weights, scales, zeros, axis, block_size), dtype)
    if block_size:
        scale, zero = _for_each_element(w, x, axis, block_size, scale, zero)
    return w.cast(dequantized(w, x, scale, zero, axis), dtype)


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
    precision: int = 0,
    saturate: int = 1,  # It applies only to float8.
) -> Value:
    if block_size:
        scale, zero = _for_each_element(w, x, axis, block_size, scale, zero)
    if precision not in (0, FLOAT, dtype_of(scale)):
        raise UnsupportedError("it divides in another precision than f32", CURE)
    return quantized(w, x, scale, zero, axis, output_dtype)


@rule("DynamicQuantizeLinear")
def dynamic_quantize_linear(w: Writer, x: Value) -> list[Value]:
    flat = w.reshape(x, -1)  # IREE reduces one axis at a time.
    low, high = (w.write(op, w.reduce(f"Reduce{op}", flat, keepdims=0), 0) for op in ("Min", "Max"))
    scale = w.Where(w.Equal(low, high), 1, (high - low) / 255)
    zero = w.cast(w.Round(w.Min(w.Max(0 - low / scale, 0), 255)), DataType.UINT8)
    return [quantized(w, x, scale, zero), scale, zero]
