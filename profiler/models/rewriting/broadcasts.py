"""Making a module refuse a call whose dynamic sizes disagree within an op.

IREE broadcasts an axis only if its type says that its size is 1. It takes any other two sizes to be
equal, and reads past the end of the smaller.
"""

from collections.abc import Iterator

from ...core.errors import quoted
from ...emitters.guards import equality
from ..graph.affine import linear_maps, plain_loop
from ..graph.graph import Graph
from ..graph.ir import Op, Value, integer_attribute, node_names
from .editor import Editor

_Axis = tuple[Value, int]


def guard_sizes(graph: Graph) -> None:
    editor, guarded = Editor(graph), set[object]()
    for op in graph.ops:
        for pair in assumed_equal(op):
            sizes = [_size(graph, *each) for each in pair]
            if sizes[0] == sizes[1] or (op.block, *sizes) in guarded:
                continue
            guarded.add((op.block, *sizes))
            values = [
                editor.index(size, op) if isinstance(size, int) else editor.dimension(*axis, op)
                for size, axis in zip(sizes, pair, strict=True)
            ]
            editor.splice(_guard(op), values, op)


def assumed_equal(op: Op) -> Iterator[tuple[_Axis, _Axis]]:
    """A cast to a static size is what is left where the other operand's size was static."""
    if op.name == "tensor.cast" and hasattr(op.operands[0].type, "rank"):
        for axis in range(getattr(op.result.type, "rank", 0)):
            if not op.result.type.is_dynamic_dim(axis):
                yield (op.operands[0], axis), (op.result, axis)
    if op.name == "tensor.concat":
        for axis in set(range(op.result.type.rank)) - {integer_attribute(op, "dim")}:
            yield from (((op.operands[0], axis), (part, axis)) for part in list(op.operands)[1:])
    firsts: dict[int, _Axis] = {}
    for value, indices in zip(op.operands, linear_maps(op) or (), strict=False):
        for axis, loop in enumerate(map(plain_loop, indices)):
            if loop is not None:
                yield firsts.setdefault(loop, (value, axis)), (value, axis)


def _size(graph: Graph, value: Value, axis: int) -> object:
    """Return the size of an axis, or the axis itself if that is not known."""
    if not value.type.is_dynamic_dim(axis):
        return value.type.shape[axis]
    shape = graph.shape(value)
    return (value, axis) if shape is None else shape[axis]


def _guard(op: Op) -> str:
    node = next((f"its node {quoted(name, 200)}" for name in node_names(op.location)), "an op")
    message = (
        f"{node} was given sizes that differ. A dynamic size of 1 is not broadcast: "
        "build with --dim NAME=1 for that"
    )
    return equality(message)
