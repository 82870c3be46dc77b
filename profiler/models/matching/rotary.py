"""`x * cos + concat(-second half of x, first half of x) * sin`, found from its concatenation."""

from collections.abc import Container, Iterator
from typing import Any

from ...core.sizes import count_of, lowest
from ...emitters.epilogue import Epilogue
from ...emitters.layouts import Layout
from ...operations.rotary import Rotary
from ..graph.expressions import LOAD, Expressions, Node
from ..graph.graph import Graph, View
from ..graph.ir import element_of, producer
from .match import Match
from .regions import regions_after, with_producers


def rotary_matches(graph: Graph, op: Any, taken: Container[Any]) -> Iterator[Match]:
    source, shape = _turned(graph, op), graph.shape(op.result)
    if source is None or not shape or lowest(count_of(shape)) < 1:
        return
    frame, last = Layout.dense(shape), len(shape) - 1
    for region in regions_after(graph, op, taken):
        if graph.shape(region.result) != shape:
            continue
        ops = with_producers(graph, region, taken)
        # The negation is a producer too, and so are the ops that make the source.
        inside = {
            each for each in ops if graph.places[each] > graph.places.get(producer(source), -1)
        }
        nodes = Expressions(graph, (inside - {op}).__contains__)
        own, turned = (nodes.load(View(value, frame)) for value in (source, op.result))
        result = nodes.of(View(region.result, frame))
        factors = [_factor_of(result, each) for each in (own, turned)]
        views = [
            View(node.loaded.base, node.loaded.layout.grouped([range(last), [last]]))
            for node in (own, *factors)
            if node and node is not turned and node.op == LOAD
        ]
        if len(views) == 3 and all(each.layout.axes[1] == frame.axes[-1] for each in views):
            operation = Rotary.sized(Rotary.kinds[0], rows=count_of(shape[:-1]), length=shape[-1])
            replaced = frozenset([op, *nodes.ops])
            yield Match(
                operation,
                Epilogue(),
                tuple(views),
                region.result,
                frame,
                replaced,
                frozenset(range(3)),
            )
            return


def _turned(graph: Graph, op: Any) -> Any:
    """The value whose halves the concatenation swaps, the first of them negated; else None."""
    shape = graph.shape(op.result)
    if not shape or len(op.operands) != 2 or op.attributes["dim"].value != len(shape) - 1:
        return None
    negation, length = producer(op.operands[0]), shape[-1]
    if element_of(op.result) != "f32" or not isinstance(length, int) or negation is None:
        return None
    negated = Expressions(graph, {negation}.__contains__).of(graph.dense_view(op.operands[0]))
    if negated.op != "arith.negf" or negated.arguments[0].op != LOAD:
        return None
    first, second = graph.copied_view(op.operands[1]), graph.step_back(negated.arguments[0].loaded)
    if not first or graph.shape(first.base) != shape:
        return None
    axes = [*Layout.dense(shape).axes[:-1], [(length // 2, 1)]]
    halves = [View(first.base, Layout.of(axes, offset)) for offset in (0, length // 2)]
    return first.base if [first, second] == halves else None


def _factor_of(total: Node, factor: Node) -> Node | None:
    """What `factor` is multiplied by, in a sum of two products."""
    for term in total.arguments if total.op == "arith.addf" else ():
        if term.op == "arith.mulf" and factor in term.arguments:
            return term.arguments[1 - term.arguments.index(factor)]
    return None
