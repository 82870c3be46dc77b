"""Rewriting an ONNX graph into ops that IREE lowers rightly."""

from collections.abc import Callable, Container
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, inliner
from onnx.reference import ReferenceEvaluator

from ...core.arrays import Array
from ...core.errors import ProfilerError, quoted
from .onnx_indexing import INDEXING_OPS
from .onnx_quantized import HELD_IN, QUANTIZED_OPS, stored
from .onnx_windows import WINDOW_OPS
from .onnx_writer import NodeWriter

_STANDARD = ("", "ai.onnx")
# IREE knows the ops that are older than this opset, but for these.
_FIRST_UNKNOWN_OPSET = 23
_EXPANDED = ("GroupNormalization", "MeanVarianceNormalization", "AffineGrid", "CenterCropPad")
_MOST_PASSES = 1000
_LONGEST_SHAPE = 64
_SIGNED = {
    TensorProto.UINT8: TensorProto.INT32,
    TensorProto.UINT16: TensorProto.INT32,
    TensorProto.UINT32: TensorProto.INT64,
}
_REALS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_SIGN_MATTERS = "Abs Sign Clip Div Mod Min Max ReduceMin ReduceMax"
_COMPARISONS = "Less LessOrEqual Greater GreaterOrEqual ArgMin ArgMax"


def inferred(model: Any) -> Any:
    """An output that is also described in `value_info` would be inferred in only one place."""
    model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    outputs = {each.name for each in model.graph.output}
    forget_values(model.graph, lambda value: value.name in outputs)
    return model


def forget_values(graph: Any, is_stale: Callable[[Any], bool]) -> None:
    kept = [value for value in graph.value_info if not is_stale(value)]
    del graph.value_info[:]
    graph.value_info.extend(kept)


def forget_sizes(graph: Any) -> None:
    """Those that were inferred or recorded. Ranks stay."""
    for value in (*graph.value_info, *graph.output):
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()


def decomposed(model: Any, weights: dict[str, Array]) -> Any:
    """With its shapes inferred."""
    model = inferred(inliner.inline_local_functions(model) if model.functions else model)
    has_bodies = False
    # A function's body may call another.
    while functions := {("", n.op_type) for n in model.graph.node if _is_unknown_function(n)}:
        before, has_bodies = len(model.graph.node), True
        names = {node.output[0]: node.name for node in model.graph.node}
        attentions = {node.name for node in model.graph.node if node.op_type == "Attention"}
        # The inliner looks for its operands' types here alone.
        model.graph.value_info.extend(
            helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            for tensor in model.graph.initializer
        )
        model = inferred(
            inliner.inline_selected_functions(
                model, sorted(functions), inline_schema_functions=True
            )
        )
        name = ""
        for node in reversed(model.graph.node):
            node.name = name = names.get(node.output[0], name)
        _guard_by_nans(model.graph, attentions)
        if len(model.graph.node) == before:
            break
    # An op's shapes may be known only once those before it are plain.
    for _ in range(_MOST_PASSES):
        if not _rewrite(NodeWriter(model, weights), folds_shapes=has_bodies):
            break
        model = inferred(model)
    for node in model.graph.node:
        if node.domain not in _STANDARD:
            raise ProfilerError(
                f"its node {quoted(node.name)} is a {node.domain}.{node.op_type}, which is not "
                "standard ONNX, and IREE cannot take it. Export the model without ONNX Runtime's "
                "graph optimizations or custom ops."
            )
    return model


def _guard_by_nans(graph: Any, attentions: Container[str]) -> None:
    """Attention gives zeros for a query that sees no key. Its body finds those from the mask,
    which would keep the weights from being fused."""
    weights = set[str]()
    for node in graph.node:
        if node.op_type == "Softmax" or (node.op_type == "Cast" and node.input[0] in weights):
            weights.add(node.output[0])
    for place, node in reversed(list(enumerate(graph.node))):
        if node.name in attentions and node.op_type == "Where" and node.input[2] in weights:
            node.input[0] = f"{node.output[0]}/unseen"
            graph.node.insert(
                place, helper.make_node("IsNaN", node.input[2:], node.input[:1], node.name)
            )


def _is_unknown_function(node: Any) -> bool:
    if node.domain not in _STANDARD or node.op_type in _RULES or not onnx.defs.has(node.op_type):
        return False
    schema = onnx.defs.get_schema(node.op_type)
    is_new = not onnx.defs.has(node.op_type, _FIRST_UNKNOWN_OPSET - 1, "")
    has_body = schema.has_function or schema.has_context_dependent_function
    return has_body and (is_new or node.op_type in _EXPANDED)


def _rewrite(w: NodeWriter, *, folds_shapes: bool) -> bool:
    """Whether anything was changed."""
    has_changed = False
    for node in w.graph.node:
        w.node = node
        if w.outdates_shapes:
            w.nodes.append(node)
            continue
        rule = _RULES.get(node.op_type) if node.domain in (*_STANDARD, "com.microsoft") else None
        # It waits until its input's rank is known.
        if node.op_type == "MatMulNBits" and w.rank(node.input[0]) is None and has_changed:
            rule = None
        try:
            results = rule(w, *node.input) if rule else None
        except NotImplementedError as error:
            cure = " Quantise the model in another way." * (node.op_type in QUANTIZED_OPS)
            raise ProfilerError(
                f"its node {quoted(node.name)}, a {node.op_type}, cannot be imported: "
                f"{error}.{cure}"
            ) from None
        if not results and folds_shapes and (value := _known_value(w)) is not None:
            w.nodes.append(w.defining(value))
        elif not results:
            w.nodes.append(node)
            continue
        for result, name in zip(
            [results] if isinstance(results, str) else results or (), node.output, strict=False
        ):
            w.nodes.append(helper.make_node("Identity", [result], [name], node.name))

        has_changed = True
    nodes = (
        [onnx.NodeProto.FromString(node.SerializeToString()) for node in w.nodes]
        if has_changed
        else None
    )
    if nodes:
        del w.graph.node[:]
        w.graph.node.extend(nodes)
    if has_changed:
        forget_values(w.graph, lambda value: value.type.tensor_type.elem_type in HELD_IN)
    if w.outdates_shapes:
        forget_sizes(w.graph)
    return has_changed


def _known_value(w: NodeWriter) -> Array | None:
    """A function's body computes with shapes, which IREE does not follow far."""
    node = w.node
    if node.op_type == "Shape" and (shape := w.shape(node.input[0])) is not None:
        return np.array(shape[w.attribute("start", 0) : w.attribute("end")], np.int64)
    arrays = {name: w.array(name) for name in node.input if name}
    is_small = all(array is not None and array.size <= _LONGEST_SHAPE for array in arrays.values())
    is_written = node.op_type == "Constant" and node.attribute[0].name == "value"
    is_opaque = "Random" in node.op_type or any(a.HasField("g") for a in node.attribute)
    if not is_small or is_written or len(node.output) > 1 or is_opaque:
        return None
    (value,) = ReferenceEvaluator(node, opsets={"": w.opset}).run(None, arrays)
    return np.asarray(value) if np.size(value) <= _LONGEST_SHAPE else None


def _matmul(w: NodeWriter, a: str, b: str) -> str | None:
    """IREE fails on a vector times a batch of matrices."""
    if w.rank(a) != 1 or (w.rank(b) or 0) < 3:
        return None
    return w("Squeeze", w("MatMul", w("Unsqueeze", a, w.integers(0)), b), w.integers(-2))


def _concat(w: NodeWriter, *parts: str) -> str | None:
    """IREE fails on a part that is always empty."""
    kept = [part for part in parts if 0 not in (w.shape(part) or ())]
    return w("Concat", *kept, **w.attributes) if 0 < len(kept) < len(parts) else None


def _with_a_sign(w: NodeWriter, *given: str) -> str | None:
    """IREE takes unsigned integers for signed ones. It can cast back to none but bytes."""
    element, op = w.element(given[0]), w.node.op_type
    compares = op in _COMPARISONS.split()
    if element not in (_SIGNED if compares else [TensorProto.UINT8]):
        return None
    operands = (
        w.cast(name, _SIGNED[element]) if w.element(name) == element else name for name in given
    )
    result = w(op, *operands, **w.attributes)
    return result if compares else w.cast(result, element)


def _cast(w: NodeWriter, x: str) -> str | None:
    if w.attribute("to") != TensorProto.UINT8 or w.element(x) not in _REALS:
        return None
    return stored(w, x, TensorProto.UINT8)


def _rotary_embedding(w: NodeWriter, x: str, *given: str) -> str | None:
    """Its own body computes with shapes, and crashes IREE if the length is a range."""
    *tables, positions = (*given, "")[:3]
    if (last := w.shape(x, slice(-1, None))) is None:
        return None
    is_flat = w.rank(x) == 3
    width = last[0] // w.attribute("num_heads") if is_flat else last[0]
    heads = w.reshape(x, 0, 0, last[0] // width, width) if is_flat else x
    turned = w.attribute("rotary_embedding_dim", 0) or width
    half, part = turned // 2, w.part(heads, 0, turned) if turned < width else heads
    tables = [w("Gather", table, positions) if positions else table for table in tables]
    tables = [w("Unsqueeze", table, w.integers(2 if is_flat else 1)) for table in tables]
    if is_interleaved := w.attribute("interleaved", 0):
        part, half = w.reshape(part, 0, 0, 0, half, 2), 1
        tables = [w("Unsqueeze", table, w.integers(-1)) for table in tables]
    cosines, sines = (w("Concat", table, table, axis=-1) for table in tables)
    swapped = w("Concat", w("Neg", w.part(part, half, 2 * half)), w.part(part, 0, half), axis=-1)
    result = w("Add", w("Mul", part, cosines), w("Mul", swapped, sines))
    result = w.reshape(result, 0, 0, 0, turned) if is_interleaved else result
    if turned < width:
        result = w("Concat", result, w.part(heads, turned, width), axis=-1)
    return w.reshape(result, 0, 0, last[0]) if is_flat else result


def _lp_normalization(w: NodeWriter, x: str) -> str | None:
    """IREE gives NaNs for a vector of zeros."""
    if w.element(x) != onnx.TensorProto.FLOAT:
        return None
    norms = w.reduce(f"ReduceL{w.attribute('p', 2)}", x, [w.attribute("axis", -1)], 1)
    return w("Div", x, w("Where", w("Equal", norms, w.number(0)), w.number(1), norms))


_RULES: dict[str, Callable[..., str | list[str] | None]] = {
    **QUANTIZED_OPS,
    **WINDOW_OPS,
    **INDEXING_OPS,
    **dict.fromkeys(f"{_SIGN_MATTERS} {_COMPARISONS}".split(), _with_a_sign),
    "Cast": _cast,
    "MatMul": _matmul,
    "Concat": _concat,
    "LpNormalization": _lp_normalization,
    "RotaryEmbedding": _rotary_embedding,
}
