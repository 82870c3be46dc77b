"""What a rule is made with: the registry, facts about values, and a writer of new nodes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType, Value

from ....core.arrays import Array

Rule = Callable[..., Value | Sequence[Value | None] | None]
"""A rule takes a writer, the node's inputs, and its attributes by keyword. It returns the values
that replace the node's results, or None to leave the node alone."""
RULES: dict[str, list[Rule]] = defaultdict(list)
_R = TypeVar("_R", bound=Rule)
_TO_THE_END = np.iinfo(np.int32).max


class UnsupportedError(Exception):
    """A node cannot be imported. The message says why, as a clause about the node."""


def rule(ops: str, domain: str = "") -> Callable[[_R], _R]:
    """Registers a rule for the op types in `ops`. An op's rules are tried in order."""

    def register(function: _R) -> _R:
        for op in ops.split():
            RULES[f"{domain}.{op}" if domain else op].append(function)
        return function

    return register


def array_of(value: Value | None) -> Array | None:
    """Returns the value's elements if it is a constant."""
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
    """Returns the sizes along those axes if they are all static."""
    if value.shape is None:
        return None
    sizes = [size for size in value.shape[axes] if isinstance(size, int)]
    return sizes if len(sizes) == len(value.shape[axes]) else None


def size_of(value: Value, axis: int) -> int:
    """Returns a size that the rule needs to be static."""
    axis %= rank_of(value)
    if (sizes := static_shape(value, slice(axis, axis + 1))) is None:
        raise UnsupportedError(f"axis {axis} of one of its inputs must have one fixed size")
    return sizes[0]


def nodes_within(node: ir.Node) -> list[ir.Node]:
    """Returns the nodes of a node's subgraphs, at any depth."""
    graphs = (a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH)
    return [inner for graph in graphs for inner in graph.all_nodes()]


class Editor(Protocol):
    opset: int

    def add(self, node: ir.Node, before: ir.Node) -> Sequence[Value]: ...
    def constant(self, array: Array, user: ir.Node) -> Value: ...


class Writer:
    """Writes the nodes that replace one node: `w.Relu(x)`, or `x + 1` for arithmetic.

    Among a node's inputs, a Python number becomes a constant of the other inputs' type, a list
    becomes an int64 constant, and an array keeps its type. Rules apply to new nodes too.
    """

    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self.editor, self.node, self.opset = editor, node, editor.opset

    def __getattr__(self, op: str) -> Callable[..., Value]:
        return partial(self.write, op)

    def write(self, op: str, *inputs: Any, **attributes: Any) -> Value:
        return self.write_many(1, op, *inputs, **attributes)[0]

    def write_many(
        self, count: int, op: str, *inputs: Any, is_final: bool = False, **attributes: Any
    ) -> Sequence[Value]:
        """Writes a node with `count` results. No rule applies to one that `is_final`."""
        typed = [x for x in inputs if isinstance(x, Value) and x.dtype != DataType.BOOL]

        def operand(x: Any) -> Value | None:
            if type(x) in (int, float):
                return self.constant(x, dtype_of(typed[0]))
            if isinstance(x, list | tuple):
                return self.constant(x, DataType.INT64)
            return x if x is None or isinstance(x, Value) else self.constant(x)

        given = {name: value for name, value in attributes.items() if value is not None}
        node = ir.node(op, list(map(operand, inputs)), given, num_outputs=count)
        node.meta["is_final"] = is_final
        return self.editor.add(node, self.node)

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

    def reduce(self, op: str, x: Value, axes: Sequence[int] = (), keepdims: int = 1) -> Value:
        if not axes:
            return self.write(op, x, keepdims=keepdims)
        if self.opset < 18 and op != "ReduceSum":
            return self.write(op, x, axes=list(axes), keepdims=keepdims)
        return self.write(op, x, list(axes), keepdims=keepdims)

    def size(self, x: Value, axis: int) -> Value:
        """Returns the size of an axis, as a tensor of one element."""
        axis %= rank_of(x)
        return self.Shape(x, start=axis, end=axis + 1)

    def count_to(self, size: Value) -> Value:
        return self.Range(0, self.Squeeze(size), 1)

    def part(self, x: Value, start: int, end: int, axis: int = -1) -> Value:
        return self.Slice(x, [start], [end], [axis])

    def pad(self, x: Value, before: Sequence[int], after: Sequence[int]) -> Value:
        leading = [0] * (rank_of(x) - len(before))
        return self.Pad(x, [*leading, *before, *leading, *after])

    def crop(self, x: Value, before: Sequence[int], after: Sequence[int]) -> Value:
        ends = [-count or _TO_THE_END for count in after]
        return self.Slice(x, list(before), ends, list(range(rank_of(x) - len(ends), rank_of(x))))
