"""Computing a language model's head for the last position alone."""

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from ...model import not_logits

_PRODUCTS = ("MatMul", "MatMulNBits")
_ELEMENTWISE = ("Add", "Mul", "Div", "Tanh", "Cast", "Identity")


def keep_last_logits(graph: ir.Graph, place: int) -> None:
    """Take the last position as early as the ops before that output treat each on its own."""
    value = logits = graph.outputs[place]
    if logits.shape is None or len(logits.shape) != 3:
        raise not_logits(str(logits.name))
    shape, maker = ir.Shape([logits.shape[0], 1, logits.shape[2]]), logits.producer()
    if maker is not None and maker.op_type == "If" and not logits.uses():
        for branch in (each.as_graph() for each in maker.attributes.values()):
            branch.outputs[logits.index()].shape = logits.shape
            keep_last_logits(branch, logits.index())
        logits.shape = shape
        return
    reader = None
    while len(value.uses()) + value.is_graph_output() == 1 and (
        earlier := _input_by_position(value)
    ):
        value.shape, reader, value = None, value.producer(), earlier
    index = ir.node("Constant", [], {"value": ir.tensor(np.array([-1], np.int64))})
    last = ir.node("Gather", [value, index.outputs[0]], {"axis": 1})
    for node, role in ((index, "index"), (last, "position")):
        node.name = node.outputs[0].name = f"{logits.name}/last_{role}"
    if reader is None:
        graph.extend([index, last])
        graph.outputs[place] = last.outputs[0]
        last.outputs[0].type = logits.type
    else:
        reader.prepend([index, last])
        reader.replace_input_with(list(reader.inputs).index(value), last.outputs[0])
    graph.outputs[place].shape = shape


def _input_by_position(value: Value) -> Value | None:
    """Return the one input of which each position makes the same position of `value`."""
    node = value.producer()
    if node is None or node.op_type not in (*_PRODUCTS, *_ELEMENTWISE):
        return None
    varying = [each for each in node.inputs if each is not None and _constant_rank(each) is None]
    ranks = [rank for each in node.inputs if each and (rank := _constant_rank(each)) is not None]
    if len(varying) != 1 or list(node.inputs).count(varying[0]) != 1:
        return None
    if node.op_type in _PRODUCTS:
        is_alone = varying[0] is node.inputs[0] and (node.op_type != "MatMul" or ranks == [2])
    else:
        is_alone = max(ranks, default=0) <= 1
    return varying[0] if is_alone else None


def _constant_rank(value: Value) -> int | None:
    """Return the rank of a constant. Tied weights are the transpose of one."""
    node = value.producer()
    if node is not None and node.op_type in ("Transpose", "Identity", "Cast") and node.inputs[0]:
        return _constant_rank(node.inputs[0])
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else len(tensor.shape)
