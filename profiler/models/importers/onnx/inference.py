"""What is known of a model's values before it runs: their types, shapes and constants."""

from contextlib import suppress
from math import prod

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from ....core.arrays import Array
from .known import is_random
from .writer import array_of, nodes_within, static_shape

_LARGEST_FOLDED = 64
_FOLDED = """Abs Add And Cast CastLike Ceil Concat ConstantOfShape Div Equal Expand Flatten Floor
    Gather Greater GreaterOrEqual Identity Less LessOrEqual Max Min Mod Mul Neg Not Or Range
    Reciprocal ReduceMax ReduceMin ReduceProd ReduceSum Reshape Round Slice Split Sqrt Squeeze
    Sub Tile Transpose Unsqueeze Where"""
_FOLDED_OPS = frozenset(_FOLDED.split())


def infer_node(node: ir.Node, opset: int) -> None:
    """Infer the types of one node's results from those of its inputs, where ONNX can."""
    inputs = {value.name: value for value in node.inputs if value is not None}
    if node.domain or any(value.type is None for value in inputs.values()):
        return
    if any(each.type == ir.AttributeType.GRAPH for each in node.attributes.values()):
        return
    types = {name: ir.serde.serialize_value(value).type for name, value in inputs.items()}
    data = {
        name: ir.serde.serialize_tensor(value.const_value)
        for name, value in inputs.items()
        if value.const_value is not None and value.const_value.size <= _LARGEST_FOLDED
    }
    if not onnx.defs.has(
        node.op_type, opset
    ):  # A rule may write an op that is newer than the model.
        opset = onnx.defs.onnx_opset_version()
    errors = (onnx.defs.SchemaError, onnx.checker.ValidationError)
    with suppress(onnx.shape_inference.InferenceError, *errors):
        found = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, opset),
            ir.serde.serialize_node(node),
            types,
            data,
            opset_imports=[onnx.helper.make_opsetid("", opset)],
        )
        for value in node.outputs:
            if value.name in found:
                value.type = ir.serde.deserialize_type_proto_for_type(found[value.name])
                refine(value, ir.serde.deserialize_type_proto_for_shape(found[value.name]))
    if node.op_type == "Reshape":
        refine(node.outputs[0], _joined_shape(node.inputs[1]))


def _joined_shape(sizes: ir.Value) -> ir.Shape | None:
    """Return what is known of a shape that is joined from constants and computed sizes."""
    maker, known = sizes.producer(), list[int | None]()
    if maker is None or maker.op_type != "Concat":
        return None
    for part in maker.inputs:
        if not (length := static_shape(part)):
            return None
        array = array_of(part)
        known += (
            [None] * length[0] if array is None else [n if n > 0 else None for n in array.tolist()]
        )
    return ir.Shape(known)


def refine(value: ir.Value, shape: ir.Shape | None) -> None:
    """Add the static sizes of `shape` to the value's shape."""
    if shape is None:
        return
    known = value.shape if value.shape is not None and len(value.shape) == len(shape) else shape
    value.shape = ir.Shape(
        [new if isinstance(new, int) else old for old, new in zip(known, shape, strict=True)]
    )


def contradicts(shape: ir.Shape | None, other: ir.Shape | None) -> bool:
    if shape is None or other is None:
        return False
    pairs = zip(shape, other, strict=False)
    return any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)


def forget_sizes(graph: ir.Graph) -> None:
    """Drop the sizes that were inferred or recorded. Ranks stay, since they cannot be inferred
    past an op of another domain."""
    for node in graph.all_nodes():
        for value in node.outputs:
            if value.shape is not None:
                value.shape = ir.Shape([None] * len(value.shape))


def folded(node: ir.Node, opset: int) -> list[Array] | None:
    """Compute the results of a node that works on shapes, which IREE does not follow far."""
    if node.domain:
        return None
    if node.op_type == "Constant":
        is_dense = "sparse_value" not in node.attributes
        tensor = ir.convenience.get_const_tensor(node.outputs[0]) if is_dense else None
        return None if tensor is None else [tensor.numpy()]
    if node.op_type == "Shape" and node.inputs[0]:
        axes = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
        shape = static_shape(node.inputs[0], axes)
        return None if shape is None else [np.array(shape, np.int64)]
    if node.op_type == "Size" and (shape := static_shape(node.inputs[0])) is not None:
        return [np.array(prod(shape), np.int64)]
    inputs = [value for value in node.inputs if value is not None]
    if node.op_type not in _FOLDED_OPS or any(value.const_value is None for value in inputs):
        return None
    shapes = map(static_shape, (*inputs, *node.outputs))
    if any(shape is None or prod(shape) > _LARGEST_FOLDED for shape in shapes):
        return None
    return evaluated(node, opset)


def evaluated(node: ir.Node, opset: int) -> list[Array] | None:
    """Compute a node's results with ONNX's reference implementation, if its inputs are known."""
    arrays = {value.name: array_of(value) for value in node.inputs if value is not None}
    if node.domain or nodes_within(node) or is_random(node):
        return None
    if any(array is None for array in arrays.values()):
        return None
    try:
        evaluator = ReferenceEvaluator(ir.serde.serialize_node(node), opsets={"": opset})
        with np.errstate(all="ignore"):
            results = evaluator.run(None, arrays)
    except Exception:  # Its errors have no type in common.
        return None
    are_tensors = all(isinstance(each, np.ndarray | np.generic) for each in results)
    return list(map(np.asarray, results)) if are_tensors else None
