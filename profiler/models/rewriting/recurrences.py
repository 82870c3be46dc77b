"""Writing out as plain loops the recurrent layers that no recipe has replaced."""

from ...core.sizes import ranged
from ...emitters.builder import Function, Tensor
from ...emitters.epilogue import Operands
from ..graph.graph import Graph
from ..graph.ir import Module, ops_of_functions
from ..graph.recurrences import is_recurrence, recurrence_at, tensors_of
from ..weights import Weights
from .editor import Editor, tidy


def expand_recurrences(module: Module, weights: Weights) -> None:
    if not (ops := list(filter(is_recurrence, ops_of_functions(module)))):
        return
    editor = Editor(Graph(module, weights))
    for op in ops:
        values = tensors_of(op)
        kind = values[0].type
        # The loops read a dynamic size from the first operand, so its range does not matter.
        shape = [
            ranged(f"%size{axis}", 1, 2) if kind.is_dynamic_dim(axis) else size
            for axis, size in enumerate(kind.shape)
        ]
        operation, function = recurrence_at(op, shape), Function("loops")
        tensors = [Tensor(function.fresh(x.name), x.shape, x.element) for x in operation.inputs]
        results = operation.in_linalg(function, Operands(tuple(tensors)))
        text = function.definition(function.symbol, tensors, results)
        for old, new in zip(op.results, editor.splice(text, values, op), strict=True):
            editor.replace(old, new, op)
        op.erase()
    tidy(module)
