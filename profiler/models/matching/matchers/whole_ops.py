"""The matcher of the operations that an importer has kept whole."""

from collections.abc import Container, Iterator

from ....emitters.epilogue import Epilogue
from ....emitters.layouts import Layout
from ...graph.expressions import UnreadableError
from ...graph.graph import Graph
from ...graph.ir import Op
from ...graph.whole_ops import is_kept_whole, operation_at, tensors_of
from ..match import Match, Reading


def whole_matches(graph: Graph, op: Op, taken: Container[Op]) -> Iterator[Match]:
    tensors, (result, *further) = tensors_of(op), op.results
    if any(graph.shape(each) is None for each in (*tensors, *op.results)):
        raise UnreadableError("its sizes do not follow from those of the inputs")
    views = tuple(map(graph.dense_view, tensors))
    operation = operation_at(op, [view.layout.shape for view in views])
    layout, ops = Layout.dense(operation.outputs[0].shape), frozenset([op])
    yield Match(operation, Epilogue(), views, result, layout, ops, further_results=tuple(further))


READINGS = [Reading("whole", 1, lambda _, op: is_kept_whole(op), whole_matches)]
