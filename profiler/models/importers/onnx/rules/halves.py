"""Computing with f16 and bf16 in f32, as ONNX Runtime does. IREE would even accumulate in them."""

from collections.abc import Sequence
from typing import Any

from onnx_ir import DataType, Value

from ..known import HALVES
from ..writer import EVERY_OP, FLOAT, Writer, nodes_within, rule

# These move their elements unchanged, or multiply them with accumulators of f32.
_NOT_WIDENED = """Attention BitCast Cast CastLike Compress Concat Conv ConvTranspose DepthToSpace
    DequantizeLinear Einsum Expand Flatten Gather GatherElements GatherND Gemm GlobalMaxPool
    Identity Interpolate MatMul MaxPool Optional OptionalGetElement OptionalHasElement Pad
    QLinearMatMul QuantizeLinear Reshape Shape Size Slice SpaceToDepth Split Squeeze TensorScatter
    Tile Transpose Unsqueeze"""
_NOT_WIDENED_OPS = frozenset(_NOT_WIDENED.split())
_UNROUNDED = "unrounded"


@rule(EVERY_OP)
def in_f32(w: Writer, *inputs: Value, **_: Any) -> Sequence[Value] | None:
    """A chain of such ops rounds only its last result."""
    half = next((x.dtype for x in inputs if x and x.dtype in HALVES), None)
    op = w.node.op_type
    if not half or op in _NOT_WIDENED_OPS or "Sequence" in op or nodes_within(w.node):
        return None
    wide = (
        x.meta.get(_UNROUNDED) or w.cast(x, FLOAT) if x and x.dtype in HALVES else x for x in inputs
    )
    pairs = zip(w.again(*wide), w.node.outputs, strict=True)
    return [_rounded(w, new, old.dtype or half) for new, old in pairs]


def _rounded(w: Writer, x: Value, dtype: DataType) -> Value:
    if dtype not in HALVES or x.dtype not in (FLOAT, None):
        return x
    rounded = w.Cast(x, to=int(dtype))
    rounded.meta[_UNROUNDED] = x
    return rounded


@rule("Cast")
def widening_cast(w: Writer, x: Value, *, to: int, **_: Any) -> Value | None:
    return x.meta.get(_UNROUNDED) if to == FLOAT else None
