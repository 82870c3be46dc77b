"""Giving the explicit CUDA kernels operands whose addresses their wide loads can take."""

from ...emitters.builder import Function, Tensor
from ..graph.graph import Graph
from ..graph.ir import Value, producer
from .editor import Editor


def copy_sliced_operands(graph: Graph) -> None:
    """IREE would pass a slice as an offset into its source, which need not be aligned."""
    editor = Editor(graph)
    for op in [each for each in graph.ops if each.name == "flow.dispatch"]:
        for place, operand in enumerate(op.operands):
            if _starts_inside_another(graph, operand):
                op.operands[place] = editor.emit(_copy, [operand], op)


def _starts_inside_another(graph: Graph, value: Value) -> bool:
    op, view = producer(value), graph.copied_view(value)
    if op and op.name == "tensor.extract_slice" and (view is None or view.layout.offset != 0):
        return True
    return view is not None and _starts_inside_another(graph, view.base)


def _copy(function: Function, source: Tensor) -> Tensor:
    """A copy outside a dispatch of its own would be folded away."""
    result = Tensor(function.fresh("aligned"), source.shape, source.element)
    sized = function.sized(result.type, result.shape)
    into = function.empty(source.shape, source.element)
    with function.nested(f"{result.name} = flow.dispatch.region -> ({sized}) {{"):
        operands = f"ins({source.name} : {source.type}) outs({into.name} : {into.type})"
        copy = function.value("copy", f"linalg.copy {operands} -> {result.type}")
        function.line(f"flow.return {copy} : {result.type}")
    return result
