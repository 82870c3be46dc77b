"""Writing ONNX nodes in the place of one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from ...core.arrays import Array
from ..weights import SMALLEST_SET_ASIDE


class NodeWriter:
    def __init__(self, model: Any, weights: dict[str, Array]) -> None:
        """`weights` has the large constants, which the graph has as inputs."""
        self.graph, self._weights, self.nodes = model.graph, weights, list[Any]()
        self.opset = next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), 0)
        graph = model.graph
        self._types = {
            v.name: v.type.tensor_type for v in (*graph.input, *graph.value_info, *graph.output)
        }
        self._small = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self._small[node.output[0]] = node.attribute[0].t
        self._made: dict[object, str] = {}
        self._count = len(graph.node) + len(graph.initializer)
        self.node: Any = None
        """The one that is being replaced."""
        self.outdates_shapes = False
        """Whether a replacement has another shape than was inferred for its node."""

    def array(self, name: str) -> Array | None:
        """Of a constant."""
        return (
            numpy_helper.to_array(self._small[name])
            if name in self._small
            else self._weights.get(name)
        )

    def rank(self, name: str) -> int | None:
        if (array := self.array(name)) is not None:
            return array.ndim
        kind = self._types.get(name)
        return len(kind.shape.dim) if kind and kind.HasField("shape") else None

    def shape(self, name: str, axes: slice = slice(None)) -> list[int] | None:
        """If it is static along those axes."""
        if name in self._small:
            return list(self._small[name].dims)[axes]
        kind = self._types.get(name)
        if not kind or not kind.HasField("shape"):
            return None
        dims = kind.shape.dim[axes]
        return [d.dim_value for d in dims] if all(d.HasField("dim_value") for d in dims) else None

    def element(self, name: str) -> int:
        """0 where it is not known."""
        if (array := self.array(name)) is not None:
            return int(helper.np_dtype_to_tensor_dtype(array.dtype))
        return int(self._types[name].elem_type) if name in self._types else 0

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    @property
    def attributes(self) -> dict[str, Any]:
        return {each.name: helper.get_attribute_value(each) for each in self.node.attribute}

    def constant(self, value: Any, dtype: Any = None) -> str:
        array, name = np.asarray(value, dtype), self._fresh()
        if array.nbytes < SMALLEST_SET_ASIDE:
            self._small[name] = self.graph.initializer.add()
            self._small[name].CopyFrom(numpy_helper.from_array(array, name))
        else:
            self.set_aside(name, array)
        return name

    def defining(self, array: Array) -> Any:
        """A node that gives the current one's result as a constant."""
        name = self.node.output[0]
        self._small[name] = numpy_helper.from_array(array, name)
        return helper.make_node("Constant", [], [name], self.node.name, value=self._small[name])

    def set_aside(self, name: str, array: Array) -> None:
        self._weights[name] = array
        if name not in self._types:
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            self.graph.input.append(helper.make_tensor_value_info(name, kind, array.shape))

    def integers(self, *values: int) -> str:
        key = ("integers", values)
        return self._made.get(key) or self._made.setdefault(key, self.constant(values, np.int64))

    def number(self, value: float) -> str:
        key = ("number", value)
        return self._made.get(key) or self._made.setdefault(key, self.constant(value, np.float32))

    def __call__(self, op: str, *inputs: str, **attributes: Any) -> str:
        """An equal node is made once."""
        key = (op, inputs, repr(attributes))
        if key not in self._made:
            self._made[key] = self._fresh()
            self.nodes.append(
                helper.make_node(op, inputs, [self._made[key]], self.node.name, **attributes)
            )
        return self._made[key]

    def cast(self, name: str, element: int) -> str:
        array = self.array(name)
        if array is not None and array.nbytes < SMALLEST_SET_ASIDE and array.ndim < 2:
            return self.constant(array.astype(helper.tensor_dtype_to_np_dtype(element)))
        return self("Cast", name, to=element)

    def reshape(self, name: str, *shape: int) -> str:
        array = self.array(name)
        return (
            self("Reshape", name, self.integers(*shape))
            if array is None
            else self.constant(array.reshape(shape))
        )

    def reduce(self, op: str, name: str, axes: Sequence[int] = (), keepdims: int = 0) -> str:
        if not axes:
            return self(op, name, keepdims=keepdims)
        if self.opset < 18:
            return self(op, name, axes=list(axes), keepdims=keepdims)
        return self(op, name, self.integers(*axes), keepdims=keepdims)

    def part(self, name: str, start: int, end: int) -> str:
        """Of its last axis."""
        return self("Slice", name, self.integers(start), self.integers(end), self.integers(-1))

    def _fresh(self) -> str:
        self._count += 1
        return f"{self.node.output[0]}/part{self._count}"
