"""Ops that compute on quantised values, decomposed into plain ones."""

from typing import Any

import numpy as np
from onnx_ir import DataType, Value

from .....core.arrays import Array
from ..writer import (
    FLOAT,
    INT32,
    MICROSOFT,
    UnsupportedError,
    Writer,
    array_of,
    dtype_of,
    padded_inputs,
    rank_of,
    rule,
)
from .quantizing import CURE, centred, dequantized, dequantized_blocks, quantized

_INT8_ACCURACY_LEVEL = 4


@rule("MatMulInteger")
def matmul_integer(
    w: Writer, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return w.MatMul(centred(w, a, a_zero, INT32, -2), centred(w, b, b_zero, INT32, -1))


@rule("ConvInteger")
def conv_integer(w: Writer, x: Value, filters: Value, *zeros: Value, **window: Any) -> Value:
    """ONNX has no Conv of integers, and in f64 these sums are exact."""
    x_zero, zero = padded_inputs(zeros, 2)
    image = centred(w, x, x_zero, DataType.DOUBLE, 1)
    return w.cast(w.Conv(image, centred(w, filters, zero, DataType.DOUBLE, 0), **window), INT32)


@rule("QLinearMatMul")
def qlinear_matmul(w: Writer, *inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    lhs, rhs = dequantized(w, a, a_scale, a_zero, -2), dequantized(w, b, b_scale, b_zero, -1)
    return quantized(w, w.MatMul(lhs, rhs), y_scale, y_zero)


@rule("QLinearConv")
def qlinear_conv(w: Writer, *inputs: Value, **window: Any) -> Value:
    x, x_scale, x_zero, filters, scale, zero, y_scale, y_zero, *bias = inputs
    operands = [dequantized(w, x, x_scale, x_zero), dequantized(w, filters, scale, zero, 0)]
    operands += [w.cast(each, FLOAT) * (x_scale * scale) for each in bias]
    return quantized(w, w.Conv(*operands, **window), y_scale, y_zero)


@rule("QGemm", MICROSOFT)
def qgemm(w: Writer, *inputs: Value, **attributes: Any) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, y_scale, y_zero = padded_inputs(inputs, 9)
    columns = -1 - attributes.get("transB", 0)
    operands = [dequantized(w, a, a_scale, a_zero), dequantized(w, b, b_scale, b_zero, columns)]
    if bias:
        operands.append(w.cast(bias, FLOAT) * (a_scale * b_scale))
    product = w.Gemm(*operands, **attributes, beta=attributes.get("alpha", 1.0))
    return quantized(w, product, y_scale, y_zero) if y_scale else product


@rule("QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearSoftmax", MICROSOFT)
@rule("QLinearConcat QLinearAveragePool QLinearGlobalAveragePool", MICROSOFT)
def qlinear(
    w: Writer, *inputs: Value, channels_last: int = 0, opset: int = 13, **attributes: Any
) -> Value:
    """Each operand comes with its scale and zero point, and so does the result."""
    if channels_last:
        raise UnsupportedError("it has its channels last", CURE)
    op = w.node.op_type.removeprefix("QLinear")
    if op == "Concat":
        scale, zero, *given = inputs
    else:
        *given, scale, zero = padded_inputs(inputs, len(inputs) // 3 * 3 + 2)
    operands = [dequantized(w, *given[at : at + 3]) for at in range(0, len(given), 3)]
    x, axis = operands[0], attributes.get("axis", -1)
    if op == "Softmax" and opset < 13 and axis % rank_of(x) < rank_of(x) - 1:
        # The old Softmax takes all the axes from that one on as one.
        return quantized(w, w.Reshape(w.Softmax(w.Flatten(x, axis=axis)), w.Shape(x)), scale, zero)
    return quantized(w, w.write(op, *operands, **attributes), scale, zero)


@rule("MatMulIntegerToFloat", MICROSOFT)
def matmul_integer_to_float(w: Writer, *inputs: Value) -> Value:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = padded_inputs(inputs, 7)
    product: Value = w.cast(w.MatMulInteger(a, b, a_zero, b_zero), FLOAT) * (a_scale * b_scale)
    return product + bias if bias else product


@rule("DynamicQuantizeMatMul", MICROSOFT)
def dynamic_quantize_matmul(w: Writer, a: Value, b: Value, scale: Value, *rest: Value) -> Value:
    steps, a_scale, a_zero = w.write_many(3, "DynamicQuantizeLinear", a)
    return matmul_integer_to_float(w, steps, b, a_scale, scale, a_zero, *rest)


@rule("MatMulNBits", MICROSOFT)
def matmul_nbits(
    w: Writer,
    *inputs: Value,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    a, b, scale, zero, order, bias = padded_inputs(inputs, 6)
    packed, scales, zeros = map(array_of, (b, scale, zero))
    if packed is None or scales is None or order or (zero and zeros is None) or 8 % bits:
        raise UnsupportedError("its weights are reordered, or are not constants", CURE)

    def unpacked(array: Array) -> Array:
        fields = np.empty((*array.shape, 8 // bits), np.uint8)
        for place, shift in enumerate(range(0, 8, bits)):
            np.right_shift(array, shift, fields[..., place])
        return np.bitwise_and(fields, (1 << bits) - 1, fields).reshape(N, -1)

    if accuracy_level == _INT8_ACCURACY_LEVEL and K % block_size == 0:
        a = _through_int8(w, a, K, block_size)
    scales = scales.reshape(N, -1)
    if zeros is None:
        zeros = np.full(scales.shape, 1 << bits - 1, np.uint8)
    elif zeros.dtype == np.uint8:
        zeros = unpacked(zeros)[:, : scales.shape[1]]
    values = unpacked(packed)[:, :K]
    weights = dequantized_blocks(w, values, scales, zeros.reshape(N, -1), 1, block_size)
    product = w.MatMul(a, w.Transpose(weights))
    return product + bias if bias else product


def _through_int8(w: Writer, a: Value, k: int, block: int) -> Value:
    """Round each block to 127 steps either side of zero."""
    leading = [0] * (rank_of(a) - 1)
    blocks = w.cast(w.reshape(a, *leading, k // block, block), FLOAT)
    scales = w.Max(w.reduce("ReduceMax", w.Abs(blocks), [-1]), 1e-30) / 127
    steps = w.cast(w.cast(w.Round(blocks * (1 / scales)), INT32), DataType.INT8)
    return w.cast(w.reshape(w.cast(steps, FLOAT) * scales, *leading, k), dtype_of(a))
