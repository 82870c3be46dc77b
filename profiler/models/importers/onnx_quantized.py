"""ONNX's quantised ops, spelled out in plain ones. IREE lowers them wrongly or not at all."""

from collections.abc import Callable
from functools import partial
from math import gcd

import numpy as np
from onnx import TensorProto, helper

from ...core.arrays import Array
from .onnx_writer import NodeWriter

FLOAT, INT32 = TensorProto.FLOAT, TensorProto.INT32
_LIMITS = {
    TensorProto.UINT8: (0, 255),
    TensorProto.INT8: (-128, 127),
    TensorProto.UINT16: (0, 65535),
    TensorProto.INT16: (-32768, 32767),
    TensorProto.UINT4: (0, 15),
    TensorProto.INT4: (-8, 7),
}
NIBBLES = {TensorProto.INT4: TensorProto.INT8, TensorProto.UINT4: TensorProto.UINT8}
HELD_IN = NIBBLES | dict.fromkeys((TensorProto.INT16, TensorProto.UINT16), INT32)
"""For the types that IREE cannot cast to."""
_SHORTEST_BLOCK = 16
_QUANTIZED_ACTIVATIONS = 4
"""MatMulNBits's accuracy level."""


def _along(w: NodeWriter, parameter: str, x: str, axis: int) -> str:
    """A parameter for each index along an axis, shaped to broadcast against `x`."""
    array, rank = w.array(parameter), w.rank(x)
    if array is not None and array.size == 1:
        return w.constant(array.reshape(()))
    if w.rank(parameter) != 1 or (rank is None and axis >= 0):
        return parameter
    return w.reshape(parameter, -1, *[1] * (-axis - 1 if axis < 0 else (rank or 0) - axis - 1))


def _centred(w: NodeWriter, x: str, zero: str, element: int, axis: int) -> str:
    array = w.array(zero)
    if not zero or (array is not None and not array.any()):
        return w.cast(x, element)
    return w("Sub", w.cast(x, element), w.cast(_along(w, zero, x, axis), element))


def dequantized(w: NodeWriter, x: str, scale: str, zero: str = "", axis: int = 1) -> str:
    return w(
        "Mul", _centred(w, x, zero, w.element(scale) or FLOAT, axis), _along(w, scale, x, axis)
    )


def quantized(
    w: NodeWriter, x: str, scale: str, zero: str = "", axis: int = 1, element: int = 0
) -> str:
    element, real = element or w.element(zero) or TensorProto.UINT8, w.element(scale) or FLOAT
    if element not in _LIMITS:
        raise NotImplementedError("its type is not an integer of 4, 8 or 16 bits")
    steps = w("Round", w("Div", x, _along(w, scale, x, axis)))
    steps = w("Add", steps, w.cast(_along(w, zero, x, axis), real)) if zero else steps
    low, high = (w.constant(end, helper.tensor_dtype_to_np_dtype(real)) for end in _LIMITS[element])
    return stored(w, w("Min", w("Max", steps, low), high), HELD_IN.get(element, element))


def stored(w: NodeWriter, whole: str, element: int) -> str:
    """IREE casts a real to an unsigned type as if that had a sign."""
    return w("Cast", w("Cast", whole, to=INT32), to=element)


def _in_blocks(
    w: NodeWriter, x: Array, scale: Array, zero: Array | None, axis: int, block: int
) -> str:
    """Constants, dequantised with a scale for each block along an axis."""
    axis %= x.ndim
    if (common := gcd(x.shape[axis], block)) >= _SHORTEST_BLOCK:  # So that the last is whole too.
        places = np.arange(0, x.shape[axis], common) // block
        scale, zero = scale.take(places, axis), None if zero is None else zero.take(places, axis)
        block = common
    margins = [
        (0, scale.shape[axis] * block - size if a == axis else 0) for a, size in enumerate(x.shape)
    ]
    padded = np.pad(x, margins)
    blocks = w.constant(padded.reshape(*x.shape[:axis], -1, block, *x.shape[axis + 1 :]))
    scales, zeros = (
        "" if a is None else w.constant(np.expand_dims(a, axis + 1)) for a in (scale, zero)
    )
    if zero is not None and zero.min() == zero.max():
        zeros = w.constant(zero.flat[0])
    whole = w.reshape(dequantized(w, blocks, scales, zeros), *padded.shape)
    if padded.shape == x.shape:
        return whole
    return w("Slice", whole, w.integers(0), w.integers(x.shape[axis]), w.integers(axis))


def dequantize_linear(w: NodeWriter, x: str, scale: str, zero: str = "") -> str:
    axis, block = w.attribute("axis", 1), w.attribute("block_size", 0)
    if not block:
        return dequantized(w, x, scale, zero, axis)
    weights, scales = w.array(x), w.array(scale)
    if weights is None or scales is None or (zero and w.array(zero) is None):
        raise NotImplementedError("its blocks are not constants")
    return _in_blocks(w, weights, scales, w.array(zero), axis, block)


def quantize_linear(w: NodeWriter, x: str, scale: str, zero: str = "") -> str:
    if w.attribute("block_size", 0):
        raise NotImplementedError("it quantises in blocks")
    return quantized(w, x, scale, zero, w.attribute("axis", 1), w.attribute("output_dtype", 0))


def dynamic_quantize_linear(w: NodeWriter, x: str) -> list[str]:
    zero, one, top = map(w.number, (0, 1, 255))
    flat = w.reshape(x, -1)  # IREE reduces one axis at a time.
    low, high = (w(op, w.reduce(f"Reduce{op}", flat), zero) for op in ("Min", "Max"))
    scale = w("Where", w("Equal", low, high), one, w("Div", w("Sub", high, low), top))
    point = w("Round", w("Min", w("Max", w("Sub", zero, w("Div", low, scale)), zero), top))
    point = stored(w, point, TensorProto.UINT8)
    return [quantized(w, x, scale, point), scale, point]


def matmul_integer(w: NodeWriter, a: str, b: str, a_zero: str = "", b_zero: str = "") -> str:
    return w("MatMul", _centred(w, a, a_zero, INT32, -2), _centred(w, b, b_zero, INT32, -1))


def conv_integer(w: NodeWriter, x: str, filters: str, x_zero: str = "", zero: str = "") -> str:
    """In f64, whose sums of these are exact. ONNX has no Conv of integers."""
    operands = (
        _centred(w, x, x_zero, TensorProto.DOUBLE, 1),
        _centred(w, filters, zero, TensorProto.DOUBLE, 0),
    )
    return w("Cast", w("Conv", *operands, **w.attributes), to=INT32)


def qlinear_matmul(w: NodeWriter, *given: str) -> str:
    a, b = (
        dequantized(w, given[at], given[at + 1], given[at + 2], axis)
        for at, axis in ((0, -2), (3, -1))
    )
    product = w("MatMul", a, b)
    return quantized(w, product, given[6], given[7])


def qlinear_conv(w: NodeWriter, *given: str) -> str:
    x, x_scale, x_zero, filters, scale, zero, y_scale, y_zero, *bias = given
    operands = [dequantized(w, x, x_scale, x_zero), dequantized(w, filters, scale, zero, 0)]
    operands += [w("Mul", w.cast(each, FLOAT), w("Mul", x_scale, scale)) for each in bias if each]
    return quantized(w, w("Conv", *operands, **w.attributes), y_scale, y_zero)


def qgemm(w: NodeWriter, *given: str) -> str:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, y_scale, y_zero = (*given, "", "", "")[:9]
    operands = [
        dequantized(w, a, a_scale, a_zero),
        dequantized(w, b, b_scale, b_zero, -1 - w.attribute("transB", 0)),
    ]
    if bias:
        operands.append(w("Mul", w.cast(bias, FLOAT), w("Mul", a_scale, b_scale)))
    product = w("Gemm", *operands, **w.attributes, beta=w.attribute("alpha", 1.0))
    return quantized(w, product, y_scale, y_zero) if y_scale else product


def _qlinear(op: str, w: NodeWriter, *given: str) -> str:
    """Each input comes with its scale and zero point, as the result's do at the end."""
    given = (*given[2:], *given[:2]) if op == "Concat" else (*given, "")[: len(given) // 3 * 3 + 2]
    attributes = {k: v for k, v in w.attributes.items() if k not in ("channels_last", "opset")}
    if w.attribute("channels_last", 0):
        raise NotImplementedError("it has its channels last")
    inputs = [
        dequantized(w, given[at], given[at + 1], given[at + 2])
        for at in range(0, len(given) - 2, 3)
    ]
    axis, rank = attributes.get("axis", -1), w.rank(given[0]) or 1
    if op == "Softmax" and w.attribute("opset", 13) < 13 and axis % rank < rank - 1:
        # It then takes all the axes from that one on as one.
        rows = w(op, w("Flatten", *inputs, axis=axis))
        return quantized(w, w("Reshape", rows, w("Shape", *inputs)), given[-2], given[-1])
    return quantized(w, w(op, *inputs, **attributes), given[-2], given[-1])


def matmul_integer_to_float(w: NodeWriter, *given: str) -> str:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = (*given, "", "", "")[:7]
    sums = w("Cast", matmul_integer(w, a, b, a_zero, b_zero), to=FLOAT)
    product = w("Mul", sums, w("Mul", a_scale, b_scale))
    return w("Add", product, bias) if bias else product


def dynamic_quantize_matmul(
    w: NodeWriter, a: str, b: str, scale: str, zero: str = "", bias: str = ""
) -> str:
    steps, a_scale, a_zero = dynamic_quantize_linear(w, a)
    return matmul_integer_to_float(w, steps, b, a_scale, scale, a_zero, zero, bias)


def matmul_nbits(
    w: NodeWriter, a: str, b: str, scale: str, zero: str = "", order: str = "", bias: str = ""
) -> str:
    k, n, block, bits = (w.attribute(name, 4) for name in ("K", "N", "block_size", "bits"))
    packed, scales, zeros = map(w.array, (b, scale, zero))
    if packed is None or scales is None or order or (zero and zeros is None) or 8 % bits:
        raise NotImplementedError("its weights are reordered, or are not constants")

    def unpacked(array: Array) -> Array:
        parts = [array.reshape(n, -1) >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return np.stack(parts, -1).reshape(n, -1)

    scales = scales.reshape(n, -1)
    if zeros is None:
        zeros = np.full(scales.shape, 1 << bits - 1, np.uint8)
    elif zeros.dtype == np.uint8:
        zeros = unpacked(zeros)[:, : scales.shape[1]]
    weights = _in_blocks(w, unpacked(packed)[:, :k], scales, zeros.reshape(n, -1), 1, block)
    if w.attribute("accuracy_level") == _QUANTIZED_ACTIVATIONS and k % block == 0 and w.rank(a):
        a = _through_int8(w, a, k, block)
    product = w("MatMul", a, w("Transpose", weights))
    return w("Add", product, bias) if bias else product


def _through_int8(w: NodeWriter, a: str, k: int, block: int) -> str:
    """Each block is rounded to 127 steps either side of zero."""
    leading = [0] * ((w.rank(a) or 0) - 1)
    blocks = w("Cast", w.reshape(a, *leading, k // block, block), to=FLOAT)
    one, top, least = (w.number(each) for each in (1, 127, 1e-30))
    scales = w("Div", w("Max", w.reduce("ReduceMax", w("Abs", blocks), [-1], 1), least), top)
    steps = stored(w, w("Round", w("Mul", blocks, w("Div", one, scales))), TensorProto.INT8)
    rounded = w("Mul", w("Cast", steps, to=FLOAT), scales)
    return w("Cast", w.reshape(rounded, *leading, k), to=w.element(a) or FLOAT)


QUANTIZED_OPS: dict[str, Callable[..., str | list[str] | None]] = {
    "DequantizeLinear": dequantize_linear,
    "QuantizeLinear": quantize_linear,
    "DynamicQuantizeLinear": dynamic_quantize_linear,
    "MatMulInteger": matmul_integer,
    "ConvInteger": conv_integer,
    "QLinearMatMul": qlinear_matmul,
    "QLinearConv": qlinear_conv,
    "QGemm": qgemm,
    "MatMulIntegerToFloat": matmul_integer_to_float,
    "DynamicQuantizeMatMul": dynamic_quantize_matmul,
    "MatMulNBits": matmul_nbits,
    **{
        f"QLinear{op}": partial(_qlinear, op)
        for op in [
            "Add",
            "Mul",
            "Sigmoid",
            "LeakyRelu",
            "Softmax",
            "Concat",
            "AveragePool",
            "GlobalAveragePool",
        ]
    },
}
