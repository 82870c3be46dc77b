"""Dynamic sizes of 1 that are broadcast. IREE takes any two dynamic sizes to be equal."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir import Value
from onnx_ir.passes.common import ShapeInferencePass

from .....core.sizes import Size, highest, lowest
from ....signature import Input
from ..files import fed_inputs
from ..inference import forget_sizes
from ..writer import EVERY_OP, Writer, rank_of, rule, static_shape

_ELEMENTWISE = """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual
    Less LessOrEqual Max Mean Min Mod Mul Or Pow PRelu Sub Sum Where Xor"""
_UNBROADCAST_AXES = dict.fromkeys(_ELEMENTWISE.split(), 0) | {"MatMul": 2}
"""Each op that broadcasts has the number of trailing axes that take no part in it."""
_MARK = "stretched_axes"
Stretch = tuple[int, int, int]
"""It holds an operand's place, its axis from the end, and the place of a longer operand."""


def mark_dynamic_broadcasts(model: ir.Model, inputs: Sequence[Input]) -> None:
    """Mark the nodes that broadcast a size of 1 at either end of the inputs' ranges.

    Stretching every dynamic size would hide the plain ops that recipes look for.
    """
    if all(isinstance(size, int) for each in inputs for size in each.shape):
        return
    for end in (lowest, highest):
        pairs = zip(model.graph.all_nodes(), _nodes_at(model, inputs, end), strict=True)
        for node, sized in pairs:
            if stretches := set(_stretches(sized)):
                node.meta[_MARK] = node.meta.get(_MARK, set()) | stretches


def _nodes_at(
    model: ir.Model, inputs: Sequence[Input], end: Callable[[Size], int]
) -> Iterator[ir.Node]:
    sized = model.clone()
    for value, each in zip(fed_inputs(sized.graph), inputs, strict=False):
        value.shape = ir.Shape(list(map(end, each.shape)))
    forget_sizes(sized.graph)
    ShapeInferencePass(check_type=False, strict_mode=False)(sized)
    yield from sized.graph.all_nodes()


def _stretches(node: ir.Node) -> Iterator[Stretch]:
    if node.domain or node.op_type not in _UNBROADCAST_AXES:
        return
    shapes = [list(each.shape or ()) if each else [] for each in node.inputs]
    for axis in range(-max(map(len, shapes)), -_UNBROADCAST_AXES[node.op_type]):
        sizes = {place: shape[axis] for place, shape in enumerate(shapes) if len(shape) >= -axis}
        longer = [place for place, size in sizes.items() if isinstance(size, int) and size > 1]
        if longer:
            yield from ((place, axis, longer[0]) for place, size in sizes.items() if size == 1)


@rule(EVERY_OP)
def stretched(w: Writer, *inputs: Value, **_attributes: Any) -> Sequence[Value] | None:
    operands = list(inputs)
    for place, axis, longer in sorted(w.node.meta.get(_MARK, ())):
        x = operands[place]
        if static_shape(x, slice(axis, axis + 1 or None)) is None:
            size, wanted = w.size(x, axis), w.size(inputs[longer], axis)
            fits = w.Or(w.Equal(size, 1), w.Equal(size, wanted))
            indices = w.count_to(wanted) * w.Min(size - 1, 1)
            indices = w.require(fits, "was given sizes that cannot be broadcast", indices)
            operands[place] = w.Gather(x, indices, axis=axis % rank_of(x))
    return None if operands == list(inputs) else w.again(*operands)
