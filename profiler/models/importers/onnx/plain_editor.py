"""Writing nodes as they are, outside the lowering and its rules."""

from collections.abc import Sequence
from itertools import count

import onnx_ir as ir
from onnx_ir import Value

from ....core.arrays import Array
from .inference import infer_node


class PlainEditor:
    def __init__(self, model: ir.Model, prefix: str) -> None:
        """New values' names start with `prefix`."""
        self.opset = model.opset_imports.get("", 0)
        self._names = (f"{prefix}/{number}" for number in count())

    def new_name(self) -> str:
        return next(self._names)

    def add(self, node: ir.Node, before: ir.Node) -> Sequence[Value]:
        node.name = f"{before.name}/{self.new_name()}"
        for value in node.outputs:
            value.name = self.new_name()
        before.prepend(node)
        infer_node(node, self.opset)
        return list(node.outputs)

    def constant(self, array: Array, user: ir.Node) -> Value:
        tensor = ir.Tensor(array, name=self.new_name())
        kind = ir.TensorType(tensor.dtype)
        value = Value(name=tensor.name, type=kind, shape=tensor.shape, const_value=tensor)
        assert user.graph is not None
        user.graph.register_initializer(value)
        return value
