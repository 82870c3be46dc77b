"""Adding ops to a model, from text, while its graph stays true."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from iree.compiler import ir

from ...core.arrays import Array
from ...core.sizes import Polynomial, Size, Variable, variables_of
from ...emitters.builder import Block, Function, Tensor, tensor_type
from ..graph.graph import Graph
from ..graph.ir import Module, Op, Value, body_arguments, body_of, element_of, inline, run_passes

_TIDY = "util.func(canonicalize,cse),func.func(canonicalize,cse),symbol-dce"


def tidy(module: Module) -> None:
    run_passes(module, _TIDY)


def tidied(graph: Graph) -> Graph:
    """Remove dead and repeated ops, and return a new graph. The old one is no longer valid."""
    tidy(graph.module)
    return Graph(graph.module, graph.weights, graph.argument_shapes, graph.steps)


class Editor:
    def __init__(self, graph: Graph) -> None:
        self.graph, self._module = graph, graph.module
        self._parsed: dict[str, Module] = {}
        self._variables: dict[tuple[str, Variable], Value] = {}

    def splice(self, text: str, arguments: Sequence[Value], before: Op) -> list[Value]:
        """Put the body of the text's function before an op, and return its results.
        What follows the function in the text is added to the module."""
        if text not in self._parsed:
            parsed = ir.Module.parse(text, self._module.context)
            symbols = ir.SymbolTable(self._module.operation)
            for other in list(parsed.body.operations)[1:]:
                if other.attributes["sym_name"].value not in symbols:
                    other.clone(ir.InsertionPoint(self._module.body))
            self._parsed[text] = parsed
        body, results = inline(self._parsed[text].body.operations[0], arguments, before)
        for op in body:
            self.graph.learn(op)
        return results

    def emit(self, write: Callable[..., Tensor], values: Sequence[Value], before: Op) -> Value:
        """Add the ops that `write` emits. It gets a function, and a tensor for each value."""
        function = Function("added")
        tensors = [
            Tensor(function.fresh("given"), self.graph.shape(value) or (), element_of(value))
            for value in values
        ]
        result = write(function, *tensors)
        variables = variables_of(size for each in (*tensors, result) for size in each.shape)
        text = function.definition(function.symbol, tensors, [result], variables)
        return self.splice(text, [*values, *self.values_of(variables, before)], before)[0]

    def index(self, size: Size, before: Op) -> Value:
        block, variables = Block(), variables_of([size])
        name, parameters = block.index(size), ", ".join(f"{each.name}: index" for each in variables)
        body = f"{block.text(2)}\n  return {name} : index"
        text = f"func.func @size({parameters}) -> index {{\n{body}\n}}"
        return self.splice(text, self.values_of(variables, before), before)[0]

    def values_of(self, variables: Sequence[Variable], within: Op) -> list[Value]:
        """Read each variable from the first argument that has it, at the start of the function that
        holds `within`."""
        function = within
        while function.parent.name != "builtin.module":
            function = function.parent
        name = function.attributes["sym_name"].value
        for argument, shape in zip(
            body_arguments(function), self.graph.argument_shapes.get(name, ()), strict=False
        ):
            for axis, size in enumerate(shape):
                for each in (each for each in variables if size == Polynomial.of(each)):
                    if (name, each) not in self._variables:
                        self._variables[name, each] = self.dimension(
                            argument, axis, body_of(function)[0]
                        )
        found = self.graph.sizes.found
        return [found[each] if each in found else self._variables[name, each] for each in variables]

    def dimension(self, value: Value, axis: int, before: Op) -> Value:
        text = f"""func.func @dimension(%of: {value.type}) -> index {{
          %axis = arith.constant {axis} : index
          %size = tensor.dim %of, %axis : {value.type}
          return %size : index
        }}"""
        return self.splice(text, [value], before)[0]

    def constant(self, literal: str, kind: Any, before: Op) -> Value:
        attribute = ir.Attribute.parse(f"{literal} : {kind}", self._module.context)
        return self.create("arith.constant", kind, [], before, value=attribute)

    def load(self, array: Array, kind: str, before: Op) -> Value:
        """Declare an array as a prepared weight, and load it."""
        context = self._module.context
        symbol = self.graph.weights.declare(self._module, array, kind)
        reference = {"global": ir.FlatSymbolRefAttr.get(symbol, context)}
        return self.create(
            "util.global.load", ir.Type.parse(kind, context), [], before, **reference
        )

    def create(
        self, name: str, kind: Any, operands: Sequence[Value], before: Op, **attributes: Any
    ) -> Value:
        place = ir.InsertionPoint(before)
        op = ir.Operation.create(name, [kind], operands, attributes, loc=before.location, ip=place)
        self.graph.learn(op.operation)
        return cast(Value, op.result)

    def replace(self, old: Value, new: Value, before: Op) -> Value:
        """Replace a value, with a cast if the two types know different sizes."""
        new = self.cast(new, old.type, before)
        old.replace_all_uses_with(new)
        return new

    def cast(self, value: Value, kind: Any, before: Op) -> Value:
        return value if value.type == kind else self.create("tensor.cast", kind, [value], before)

    def typed(self, value: Value, before: Op) -> Value:
        """Cast a value to the type that has all its static sizes."""
        text = tensor_type(self.graph.shape(value) or (), element_of(value))
        if text == str(value.type):
            return value
        return self.create(
            "tensor.cast", ir.Type.parse(text, self._module.context), [value], before
        )
