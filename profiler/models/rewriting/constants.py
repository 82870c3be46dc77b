"""Computing ahead of time what no input affects, such as packed weights."""

from math import inf, prod

from ..graph.graph import Graph
from ..graph.interpreter import Interpreter
from ..graph.ir import Op, defining_op, element_of, static_shape, users_of
from ..spilling import Spill
from ..weights import SMALLEST_SET_ASIDE
from .editor import Editor

_SOURCES = ("arith.constant", "util.global.load", "tensor.empty", "linalg.fill")


def fold_constants(graph: Graph, largest_count: float = inf) -> bool:
    """Fold the constants of up to `largest_count` elements. Tell whether the interpreter could
    compute them all."""
    editor, folded_all = Editor(graph), True
    foldable = {
        op.results[0]
        for op in graph.ops
        if len(op.results) == 1 and _is_worth_folding(graph, op, largest_count)
    }
    arrays, spill = {}, Spill()
    for op in graph.ops:
        if len(op.results) != 1 or (value := op.result) not in foldable:
            continue
        if all(len(user.results) == 1 and user.result in foldable for user in users_of(value)):
            continue
        try:
            arrays[value] = spill.kept(Interpreter(graph).array(value))
        except (NotImplementedError, IndexError):
            folded_all = False
    for value, array in arrays.items():
        op = defining_op(value)
        if array.nbytes < SMALLEST_SET_ASIDE:
            folded = editor.constant(f'dense<"0x{array.tobytes().hex()}">', value.type, op)
        else:
            folded = editor.load(array, str(value.type), op)

        value.replace_all_uses_with(folded)
    return folded_all


def _is_worth_folding(graph: Graph, op: Op, largest_count: float) -> bool:
    """A broadcast would only grow, and IREE has no plain bytes for booleans."""
    value, shape = op.result, static_shape(op.result)
    if op.name in _SOURCES or shape is None or not graph.is_constant(value):
        return False
    if element_of(value) in ("i1", "i4", "index") or not 0 < prod(shape) <= largest_count:
        return False
    layout = graph.origins(graph.dense_view(value))[-1].layout
    return not layout.is_broadcast or prod(shape) <= SMALLEST_SET_ASIDE
