"""Elementwise ops, products and norms."""

from typing import Any

from onnx_ir import DataType, Value

from ..writer import Writer, dtype_of, rank_of, rule

_SIGNED = {
    DataType.UINT8: DataType.INT32,
    DataType.UINT16: DataType.INT32,
    DataType.UINT32: DataType.INT64,
}
_COMPARISONS = "Less LessOrEqual Greater GreaterOrEqual ArgMin ArgMax"


@rule(f"Abs Sign Clip Div Mod Min Max ReduceMin ReduceMax {_COMPARISONS}")
def with_a_sign(w: Writer, *inputs: Value, **attributes: Any) -> Value | None:
    """IREE takes unsigned integers for signed ones. It can cast back to none but bytes."""
    dtype, compares = inputs[0].dtype, w.node.op_type in _COMPARISONS.split()
    if dtype not in (_SIGNED if compares else [DataType.UINT8]):
        return None
    operands = (w.cast(x, _SIGNED[dtype]) if x and x.dtype == dtype else x for x in inputs)
    result = w.write(w.node.op_type, *operands, **attributes)
    return result if compares else w.cast(result, dtype)


@rule("Cast")
def cast(w: Writer, x: Value, *, to: int, **_: Any) -> Value | None:
    """IREE casts a float to an unsigned type as if that had a sign."""
    if to != DataType.UINT8 or not dtype_of(x).is_floating_point():
        return None
    return w.cast(w.cast(x, DataType.INT32), DataType.UINT8)


@rule("MatMul")
def matmul(w: Writer, a: Value, b: Value) -> Value | None:
    """IREE fails on a vector times a batch of matrices."""
    if rank_of(a) != 1 or rank_of(b) < 3:
        return None
    return w.Squeeze(w.MatMul(w.Unsqueeze(a, [0]), b), [-2])


@rule("LpNormalization")
def lp_normalization(w: Writer, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    """IREE gives NaNs for a vector of zeros."""
    norms = w.reduce(f"ReduceL{p}", x, [axis])
    return x / w.Where(w.Equal(norms, 0), 1, norms)
