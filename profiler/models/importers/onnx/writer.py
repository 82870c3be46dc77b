"""What a rule is made with: the registry, facts about values, and a writer of new nodes."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, Self, TypeVar

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType, Value

from ....core.arrays import Array
from ....core.errors import quoted

Rule = Callable[..., Value | Sequence[Value | None] | None]
"""A rule takes a writer, the node's inputs, and its attributes by keyword. It returns the values
that replace the node's results, or None to leave the node alone."""
RULES: dict[str, list[Rule]] = defaultdict(list)
_R = TypeVar("_R", bound=Rule)
EVERY_OP = "*"
"""Rules under this name are tried first, on every standard op."""
MICROSOFT = "com.microsoft"
FLOAT, INT32, INT64 = DataType.FLOAT, DataType.INT32, DataType.INT64
_TO_THE_END = np.iinfo(np.int32).max


class UnsupportedError(Exception):
    """A node cannot be imported. The cause is a clause about the node, and the cure a sentence."""

    def __init__(self, cause: str, cure: str = "Export the model with other ops in its place"):
        super().__init__(f"{cause}. {cure}.")


def rule(ops: str, domain: str = "") -> Callable[[_R], _R]:
    """Register a rule for the op types in `ops`. An op's rules are tried in order."""

    def register(function: _R) -> _R:
        for op in ops.split():
            RULES[f"{domain}.{op}" if domain else op].append(function)
        return function

    return register


def array_of(value: Value | None) -> Array | None:
    """Return the value's elements if it is a constant."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def dtype_of(value: Value) -> DataType:
    if value.dtype is None:
        raise UnsupportedError("the type of one of its inputs is not known")
    return value.dtype


def rank_of(value: Value) -> int:
    if value.shape is None:
        raise UnsupportedError("the rank of one of its inputs is not known")
    return len(value.shape)


def static_shape(value: Value, axes: slice = slice(None)) -> list[int] | None:
    """Return the sizes along those axes if they are all static."""
    if value.shape is None:
        return None
    sizes = [size for size in value.shape[axes] if isinstance(size, int)]
    return sizes if len(sizes) == len(value.shape[axes]) else None


def size_of(value: Value, axis: int) -> int:
    """Return a size that the rule needs to be static."""
    axis %= rank_of(value)
    if (sizes := static_shape(value, slice(axis, axis + 1))) is None:
        raise UnsupportedError(
            f"axis {axis} of one of its inputs has no fixed size",
            "Give --dim a single size for the dimension that it follows from",
        )
    return sizes[0]


def sizes_of(value: Value, first: int = 0) -> list[int]:
    return [size_of(value, axis) for axis in range(first, rank_of(value))]


def list_of(value: Value, name: str) -> list[Any]:
    """Return the elements of an input that the rule needs to be a constant."""
    if (array := array_of(value)) is None:
        raise UnsupportedError(
            f"its input {name} is not a constant", "Export the model with a constant there"
        )
    return list(array.ravel().tolist())


def padded_inputs(inputs: Sequence[Value], count: int) -> list[Any]:
    """Optional inputs at the end may be left out."""
    return [*inputs, *[None] * count][:count]


def nodes_within(node: ir.Node) -> list[ir.Node]:
    """Return the nodes of a node's subgraphs, at any depth."""
    graphs = (a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH)
    return [inner for graph in graphs for inner in graph.all_nodes()]


def full_name(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else str(node.op_type)


def discard(node: ir.Node) -> None:
    """Remove a node, with the uses that its subgraphs make of outer values."""
    for inner in nodes_within(node):
        inner.resize_inputs(0)
        inner.meta["is_final"] = True
    if node.graph is not None:
        node.graph.remove(node, safe=True)


class Editor(Protocol):
    opset: int

    def add(self, node: ir.Node, before: ir.Node) -> Sequence[Value]: ...
    def constant(self, array: Array, user: ir.Node) -> Value: ...
    def new_name(self) -> str: ...


class Writer:
    """Write the nodes that replace one node: `w.Relu(x)`, or `x + 1` for arithmetic.

    Among a node's inputs, a Python number becomes a constant of the other inputs' type, a list
    becomes an int64 constant, and an array keeps its type. Rules apply to new nodes too.
    """

    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self.editor, self.node, self.opset = editor, node, editor.opset

    def __enter__(self) -> Self:
        """Arithmetic on values is written by this writer, until it exits."""
        self._outer = ir.set_value_magic_handler(self)
        return self

    def __exit__(self, *_: object) -> None:
        ir.set_value_magic_handler(self._outer)

    def __getattr__(self, op: str) -> Callable[..., Value]:
        return partial(self.write, op)

    def write(self, op: str, *inputs: Any, **attributes: Any) -> Value:
        return self.write_many(1, op, *inputs, **attributes)[0]

    def write_many(
        self, count: int, op: str, *inputs: Any, is_final: bool = False, **attributes: Any
    ) -> Sequence[Value]:
        """Write a node with `count` results. No rule applies to one that `is_final`."""
        node = self._node(count, op, inputs, attributes)
        node.meta["is_final"] = is_final
        return self.editor.add(node, self.node)

    def again(self, *inputs: Any) -> Sequence[Value]:
        """Write the node's own op on other inputs, with the same attributes and result shapes."""
        old = self.node
        node = self._node(len(old.outputs), old.op_type, inputs, old.attributes)
        for result, like in zip(node.outputs, old.outputs, strict=True):
            result.shape = like.shape
        return self.editor.add(node, old)

    def _node(
        self, count: int, op: str, inputs: Sequence[Any], attributes: Mapping[str, Any]
    ) -> ir.Node:
        typed = [x for x in inputs if isinstance(x, Value)]
        typed.sort(key=lambda x: x.dtype == DataType.BOOL)

        def operand(x: Any) -> Value | None:
            if type(x) in (int, float):
                return self.constant(x, dtype_of(typed[0]))
            if isinstance(x, list | tuple):
                return self.constant(x, DataType.INT64)
            return x if x is None or isinstance(x, Value) else self.constant(x)

        given = {name: value for name, value in attributes.items() if value is not None}
        return ir.node(op, list(map(operand, inputs)), given, num_outputs=count)

    @property
    def declared_shape(self) -> list[int] | None:
        """The shape of the node's first result, if that is static."""
        return static_shape(self.node.outputs[0])

    def constant(self, value: Any, dtype: DataType | None = None) -> Value:
        return self.editor.constant(np.asarray(value, dtype and dtype.numpy()), self.node)

    def cast(self, x: Value, dtype: DataType) -> Value:
        return x if x.dtype == dtype else self.Cast(x, to=int(dtype))

    def reshape(self, x: Value, *shape: int) -> Value:
        """A size of 0 copies the input's size at that place."""
        array = array_of(x)
        if array is None or 0 in shape:
            return self.Reshape(x, shape)
        return self.constant(array.reshape(shape))

    def along(self, x: Value, axis: int, rank: int) -> Value:
        """Shape a vector to run along one axis of a tensor of that rank."""
        return self.reshape(x, -1, *[1] * (rank - 1 - axis % rank))

    def sizes(self, *parts: Value | int) -> Value:
        """Join numbers and vectors of sizes into a shape."""
        return self.Concat(*([each] if isinstance(each, int) else each for each in parts), axis=0)

    def full(self, shape: Value | Sequence[int], number: float, dtype: DataType) -> Value:
        return self.Expand(self.constant(number, dtype), shape)

    def at(self, x: Value, index: Value | int, axis: int = 0) -> Value:
        """Return the part of `x` at one index, without that axis."""
        return self.Gather(x, index if isinstance(index, Value) else np.int64(index), axis=axis)

    def moved(self, x: Value, axis: int, to: int) -> Value:
        order = list(range(rank := rank_of(x)))
        order.insert(to % rank, order.pop(axis))
        return x if order == sorted(order) else self.Transpose(x, perm=order)

    def clamp(self, x: Value, low: Any, high: Any) -> Value:
        return self.Min(self.Max(x, low), high)

    def reduce(
        self, op: str, x: Value, axes: Sequence[int] = (), keepdims: int = 1, **more: Any
    ) -> Value:
        if not axes:
            return self.write(op, x, keepdims=keepdims, **more)
        if self.opset < 18 and op != "ReduceSum":
            return self.write(op, x, axes=list(axes), keepdims=keepdims, **more)
        return self.write(op, x, list(axes), keepdims=keepdims, **more)

    def copy(self, x: Value, like: Value) -> Value:
        """Write a node of its own for a graph's output, with the type that `like` has."""
        node = ir.node("Identity", [x], name=self.node.name)
        node.meta["is_final"] = True
        result = node.outputs[0]
        result.name, result.type, result.shape = self.editor.new_name(), like.type, like.shape
        self.node.prepend(node)
        return result

    def require(self, condition: Value, need: str, x: Value) -> Value:
        """Return `x`. A call in which the condition is false fails with what the node needs."""
        message = f"its node {quoted(self.node.name, 200)} {need}"
        result = self.write("Require", condition, x, message=message, is_final=True)
        result.type, result.shape = x.type, x.shape
        return result

    def element(self, x: Value, index: int) -> Value:
        """Return one element of a vector, as a vector. One that was joined to others is itself."""
        maker = x.producer()
        for part in maker.inputs if maker and maker.op_type == "Concat" else ():
            if index < size_of(part, 0):
                return self.element(part, index)
            index -= size_of(part, 0)
        return x if static_shape(x) == [1] else self.part(x, index, index + 1)

    def size(self, x: Value, axis: int) -> Value:
        """Return the size of an axis, as a tensor of one element."""
        axis %= rank_of(x)
        return self.Shape(x, start=axis, end=axis + 1)

    def count_to(self, size: Value) -> Value:
        return self.Range(0, self.reshape(size), 1)

    def indices(self, x: Value, axis: int) -> Value:
        """Return the indices along an axis, shaped to broadcast against `x`."""
        return self.along(self.count_to(self.size(x, axis)), axis, rank_of(x))

    def part(self, x: Value, start: int, end: int, axis: int = -1) -> Value:
        return self.Slice(x, [start], [end], [axis])

    def pad(self, x: Value, before: Sequence[int], after: Sequence[int], fill: float = 0) -> Value:
        leading = [0] * (rank_of(x) - len(before))
        return self.Pad(x, [*leading, *before, *leading, *after], *([fill] if fill else []))

    def crop(self, x: Value, before: Sequence[int], after: Sequence[int]) -> Value:
        ends = [-count or _TO_THE_END for count in after]
        return self.Slice(x, list(before), ends, list(range(rank_of(x) - len(ends), rank_of(x))))
