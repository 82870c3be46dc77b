"""The matcher of the recurrent layers that an importer has kept whole."""

from collections.abc import Container, Iterator

from ....emitters.epilogue import Epilogue
from ....emitters.layouts import Layout
from ...graph.expressions import UnreadableError
from ...graph.graph import Graph
from ...graph.ir import Op
from ...graph.recurrences import is_recurrence, recurrence_at, tensors_of
from ..match import Match, Reading


def recurrence_matches(graph: Graph, op: Op, taken: Container[Op]) -> Iterator[Match]:
    tensors, (result, *lasts) = tensors_of(op), op.results
    if any(graph.shape(each) is None for each in (*tensors, *op.results)):
        raise UnreadableError("its sizes do not follow from those of the inputs")
    views = tuple(map(graph.dense_view, tensors))
    operation = recurrence_at(op, views[0].layout.shape)
    layout = Layout.dense(operation.outputs[0].shape)
    yield Match(
        operation, Epilogue(), views, result, layout, frozenset([op]), further_results=tuple(lasts)
    )


READINGS = [Reading("recurrence", 1, lambda _, op: is_recurrence(op), recurrence_matches)]
