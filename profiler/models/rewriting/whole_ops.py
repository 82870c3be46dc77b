"""Writing out as plain loops the operations that were kept whole, and that no recipe replaced."""

from ...emitters.builder import Function, Tensor
from ...emitters.epilogue import Operands
from ..graph.graph import Graph
from ..graph.ir import Module, ops_of_functions
from ..graph.whole_ops import any_shape, is_kept_whole, operation_at, tensors_of
from ..weights import Weights
from .editor import Editor, tidy


def expand_whole_ops(module: Module, weights: Weights) -> None:
    if not (ops := list(filter(is_kept_whole, ops_of_functions(module)))):
        return
    editor = Editor(Graph(module, weights))
    for op in ops:
        values = tensors_of(op)
        sizes = ([size if size >= 0 else None for size in each.type.shape] for each in values)
        operation = operation_at(op, [any_shape(f"%size{n}", own) for n, own in enumerate(sizes)])
        function = Function("loops")
        tensors = [Tensor(function.fresh(x.name), x.shape, x.element) for x in operation.inputs]
        results = operation.in_linalg(function, Operands(tuple(tensors)))
        text = function.definition(function.symbol, tensors, results)
        for old, new in zip(op.results, editor.splice(text, values, op), strict=True):
            editor.replace(old, new, op)
        op.erase()
    tidy(module)
