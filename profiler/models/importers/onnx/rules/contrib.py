"""ONNX Runtime's fused ops, which its optimiser and its GenAI exporter write."""

from collections.abc import Sequence
from functools import reduce
from math import pi, sqrt
from typing import Any

import numpy as np
from onnx_ir import DataType, Value

from ..writer import (
    FLOAT,
    INT32,
    MICROSOFT,
    UnsupportedError,
    Writer,
    dtype_of,
    padded_inputs,
    rank_of,
    rule,
    size_of,
)

_ACTIVATIONS = """Relu Tanh Sigmoid LeakyRelu HardSigmoid Elu Selu Softplus Softsign
    ThresholdedRelu HardSwish"""


def _total(w: Writer, *terms: Value | None) -> Value:
    return reduce(w.Add, filter(None, terms))


@rule("Gelu BiasGelu FastGelu", MICROSOFT)
def gelu(w: Writer, x: Value, bias: Value | None = None) -> Value:
    x = _total(w, x, bias)
    if w.node.op_type == "FastGelu":
        return x * 0.5 * (w.Tanh((x + x * x * x * 0.044715) * sqrt(2 / pi)) + 1)
    return x * 0.5 * (w.Erf(x / sqrt(2)) + 1)


@rule("QuickGelu", MICROSOFT)
def quick_gelu(w: Writer, x: Value, *, alpha: float = 1.702) -> Value:
    return x * w.Sigmoid(x if alpha == 1 else x * alpha)


@rule("LayerNormalization", MICROSOFT)
def early_layer_norm(w: Writer, *inputs: Value, **attributes: Any) -> Sequence[Value]:
    return w.again(*inputs)


@rule("SimplifiedLayerNormalization", MICROSOFT)
def rms_norm(
    w: Writer, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    factor = 1 / w.Sqrt(w.reduce("ReduceMean", x * x, range(rank_of(x))[axis:]) + epsilon)
    return [w.cast(x * factor, dtype_of(scale)) * scale, w.cast(factor, DataType(stash_type))]


@rule("SkipLayerNormalization SkipSimplifiedLayerNormalization", MICROSOFT)
def skip_norm(
    w: Writer, x: Value, skip: Value, scale: Value, *rest: Value, epsilon: float = 1e-12
) -> list[Value | None]:
    if any(each.uses() or each.is_graph_output() for each in w.node.outputs[1:3]):
        raise UnsupportedError("its mean and variance are only for training")
    if "Simplified" in w.node.op_type:
        total = _total(w, x, skip, *rest)
        return [rms_norm(w, total, scale, epsilon=epsilon)[0], None, None, total]
    shift, bias = padded_inputs(rest, 2)
    total = _total(w, x, bias, skip)
    return [w.LayerNormalization(total, scale, shift, epsilon=epsilon), None, None, total]


@rule("EmbedLayerNormalization", MICROSOFT)
def embed_norm(
    w: Writer, *inputs: Value, epsilon: float = 1e-12, mask_index_type: int = 1
) -> list[Value]:
    ids, segments, by_word, by_place, by_segment, scale, shift, mask, places = padded_inputs(
        inputs, 9
    )
    placed = w.Gather(by_place, places) if places else w.Gather(by_place, w.indices(ids, 1))
    total = _total(w, w.Gather(by_word, ids), placed, segments and w.Gather(by_segment, segments))
    counted = w.cast(w.Equal(mask, 1), INT32) if mask else ids * 0
    lengths = w.reduce("ReduceSum", counted, [1], 0)
    return [w.LayerNormalization(total, scale, shift, epsilon=epsilon), lengths, total]


def _activated(w: Writer, x: Value, name: str, parameters: Sequence[float | None]) -> Value:
    if name == "Clip":
        return w.Clip(x, *parameters)
    if name and name not in _ACTIVATIONS.split():
        raise UnsupportedError(f"its activation {name} is not supported")
    named = dict(zip(("alpha", "beta", "gamma"), parameters, strict=False))
    return w.write(name, x, **named) if name else x


@rule("FusedConv", MICROSOFT)
def fused_conv(
    w: Writer,
    *inputs: Value,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Value:
    total = _total(w, w.Conv(*filter(None, inputs[:3]), **window), *inputs[3:])
    return _activated(w, total, activation, activation_params)


@rule("FusedGemm", MICROSOFT)
def fused_gemm(w: Writer, *inputs: Value, activation: str = "", **attributes: Any) -> Value:
    parameters = [attributes.pop(f"activation_{name}", None) for name in ("alpha", "beta", "gamma")]
    return _activated(w, w.Gemm(*inputs, **attributes), activation, parameters)


@rule("FusedMatMul", MICROSOFT)
def fused_matmul(
    w: Writer,
    a: Value,
    b: Value,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, has_batch_inside: int, is_transposed: int) -> Value:
        x = w.moved(x, 0, -2) if has_batch_inside else x
        return w.moved(x, -1, -2) if is_transposed and rank_of(x) > 1 else x

    product = w.MatMul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return product if alpha == 1 else product * alpha


@rule("GatherBlockQuantized", MICROSOFT)
def gather_blocks(
    w: Writer,
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    was_nibbles: int = 0,
) -> Value:
    """Dequantise only the rows that are read. Bytes hold several values along the last axis."""
    rank, is_packed = rank_of(table), not was_nibbles
    gather_axis, axis = gather_axis % rank, quantize_axis % rank
    if axis == gather_axis or not block_size:
        raise UnsupportedError("its blocks do not lie within the rows that it gathers")
    axis += rank_of(indices) - 1 if axis > gather_axis else 0

    def rows(x: Value) -> Value:
        values = w.cast(w.Gather(x, indices, axis=gather_axis), INT32)
        if is_packed and bits < 8:
            fields = w.Unsqueeze(values, [-1]) / (2 ** np.arange(0, 8, bits, dtype=np.int32))
            leading = [0] * (rank_of(values) - 1)
            values = w.reshape(
                w.BitwiseAnd(fields, 2**bits - 1), *leading, size_of(x, -1) * 8 // bits
            )
        return w.cast(values, FLOAT)

    values = rows(table)
    blocks = w.constant(np.arange(size_of(values, axis)) // block_size)
    zero = w.Gather(rows(zeros), blocks, axis=axis) if zeros else 2 ** (bits - 1) * is_packed
    scale = w.Gather(w.Gather(scales, indices, axis=gather_axis), blocks, axis=axis)
    return w.cast(values - zero, dtype_of(scales)) * scale
