"""Joining the quantised projections of queries, keys and values into one product.

It then has its input to itself, and takes in the norm and the rounding in front of it.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ....core.arrays import Array
from .writer import MICROSOFT, array_of, full_name, padded_inputs

_ORDER, _BIAS = 4, 5
# Two products of one input are more often a gate and what it gates, which are matched as such.
_FEWEST_JOINED = 3


def join_projections(model: ir.Model) -> None:
    has_joined = False
    for graph in list(model.graphs()):
        groups = defaultdict(list)
        for node in graph:
            if full_name(node) == f"{MICROSOFT}.MatMulNBits" and (arrays := _constants_of(node)):
                form = [repr(each) for name, each in sorted(node.attributes.items()) if name != "N"]
                kinds = [(place, each.dtype, each.shape[1]) for place, each in arrays.items()]
                groups[node.inputs[0], *form, *kinds].append((node, arrays))
        for group in groups.values():
            if len(group) >= _FEWEST_JOINED:
                _join(graph, *zip(*group, strict=True))
                has_joined = True
    if has_joined:  # This drops the weights that were joined.
        passes.RemoveUnusedNodesPass()(model)


def _constants_of(node: ir.Node) -> dict[int, Array]:
    """Return the inputs after the first by their places, each with a row for each column of the
    result. A bias that is added afterwards is among them. Return none unless all can be joined."""
    given, columns = dict(enumerate(padded_inputs(node.inputs, _BIAS + 1))), _columns(node)
    if add := _added_bias(node):
        given[_BIAS] = next(each for each in add.inputs if each is not node.outputs[0])
    arrays = {place: array_of(value) for place, value in given.items() if place and value}
    kept = {
        p: a.reshape(columns, -1)
        for p, a in arrays.items()
        if a is not None and columns and a.size % columns == 0
    }
    return kept if len(kept) == len(arrays) and _ORDER not in kept else {}


def _columns(node: ir.Node) -> int:
    return node.attributes.get_int("N") or 0


def _added_bias(node: ir.Node) -> ir.Node | None:
    result = node.outputs[0]
    if any(node.inputs[_BIAS:]) or result.is_graph_output() or len(result.uses()) != 1:
        return None
    (user,) = result.consumers()
    shapes = [array.shape for array in map(array_of, user.inputs) if array is not None]
    is_bias = full_name(user) == "Add" and shapes == [(_columns(node),)]
    return user if is_bias and user.graph is node.graph else None


def _join(graph: ir.Graph, nodes: Sequence[ir.Node], constants: Sequence[dict[int, Array]]) -> None:
    """Replace each product, with any bias that is added to it, by a slice of the joined one."""
    first, name = nodes[0], f"{nodes[0].outputs[0].name}/joined"

    def constant(label: object, array: Array) -> ir.Value:
        tensor = ir.tensor(array, name=f"{name}/{label}")
        value = ir.val(f"{name}/{label}", tensor.dtype, tensor.shape, const_value=tensor)
        graph.register_initializer(value)
        return value

    inputs: list[ir.Value | None] = [first.inputs[0], *[None] * max(constants[0])]
    for place in constants[0]:
        array = np.concatenate([each[place] for each in constants])
        inputs[place] = constant(place, array.ravel() if place == _BIAS else array)
    ends = np.cumsum([0, *map(_columns, nodes)])
    attributes = {**first.attributes, "N": int(ends[-1])}
    joined = ir.node(first.op_type, inputs, attributes, domain=MICROSOFT, name=first.name)
    joined.outputs[0].name = name
    first.prepend(joined)
    for number, node in enumerate(nodes):
        last = _added_bias(node) or node
        bounds = (ends[number], ends[number + 1], -1)
        limits = [
            constant(f"{number}/{n}", np.array([each], np.int64)) for n, each in enumerate(bounds)
        ]
        part = ir.node("Slice", [joined.outputs[0], *limits], name=node.name)
        old = list(dict.fromkeys([last, node]))
        ir.convenience.replace_nodes_and_values(
            graph, last, old, [part], last.outputs, part.outputs
        )
