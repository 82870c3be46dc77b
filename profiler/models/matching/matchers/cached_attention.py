"""The matcher of attention over a cache, which the importer keeps as one op."""

from collections.abc import Container, Iterator

from ....core.sizes import count_of
from ....emitters.layouts import Layout
from ...graph.cached_attention import is_cached_attention, operation_of
from ...graph.expressions import UnreadableError
from ...graph.graph import Graph, View
from ...graph.ir import Op
from ..match import Match, Reading

_PROJECTIONS = frozenset([0, 3, 4])
"""The query and the new keys and values may be slices of one product."""


def cached_attention_matches(graph: Graph, op: Op, taken: Container[Op]) -> Iterator[Match]:
    if any(graph.shape(value) is None for value in op.operands):
        raise UnreadableError("its sizes do not follow from the inputs'")
    views = list(map(graph.dense_view, op.operands))
    operation = operation_of(op, [view.layout.shape for view in views])
    for place in _PROJECTIONS:
        views[place] = _earliest_with_rows(graph, views[place])
    result, *caches = op.results
    layout = Layout.dense([count_of(operation.outputs[0].shape)])
    yield Match(
        operation,
        operation.epilogue,
        tuple(views),
        result,
        layout,
        frozenset([op]),
        _PROJECTIONS,
        further_results=tuple(caches),
    )


def _earliest_with_rows(graph: Graph, view: View) -> View:
    return [each for each in graph.origins(view) if each.layout.axes[-1] == view.layout.axes[-1]][
        -1
    ]


READINGS = [
    Reading("cached_attention", 1, lambda _, op: is_cached_attention(op), cached_attention_matches)
]
