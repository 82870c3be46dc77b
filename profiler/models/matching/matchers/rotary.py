"""The matcher of rotary embedding: `x * cos + concat(-x[half:], x[:half]) * sin`."""

from collections.abc import Container, Iterator

from ....core.sizes import count_of, lowest
from ....emitters.epilogue import Epilogue
from ....emitters.layouts import Layout
from ....operations.rotary import Rotary
from ...graph.expressions import LOAD, Expressions, Node
from ...graph.graph import Graph, View
from ...graph.ir import Op, Value, element_of, integer_attribute, producer
from ..match import Match, Reading
from ..regions import regions_after, with_producers


def rotary_matches(graph: Graph, op: Op, taken: Container[Op]) -> Iterator[Match]:
    source, shape = _rotated(graph, op), graph.shape(op.result)
    if source is None or not shape or lowest(count_of(shape)) < 1:
        return
    frame, last = Layout.dense(shape), len(shape) - 1
    for region in regions_after(graph, op, taken):
        if graph.shape(region.result) != shape:
            continue
        ops = with_producers(graph, region, taken)
        # The negation is a producer too, and so are the ops that make the source.
        before = producer(source)
        start = graph.places[before] if before else -1
        inside = {each for each in ops if graph.places[each] > start}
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
            in_place = frozenset(range(3))
            yield Match(
                operation, Epilogue(), tuple(views), region.result, frame, replaced, in_place
            )
            return


def _rotated(graph: Graph, op: Op) -> Value | None:
    """Return the value whose halves the concatenation swaps, with the first of them negated."""
    shape = graph.shape(op.result)
    if not shape or len(op.operands) != 2 or integer_attribute(op, "dim") != len(shape) - 1:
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
    """Return what `factor` is multiplied by in a sum of two products."""
    for term in total.arguments if total.op == "arith.addf" else ():
        if term.op == "arith.mulf" and factor in term.arguments:
            return term.arguments[1 - term.arguments.index(factor)]
    return None


READINGS = [Reading("rotary", 1, lambda _, op: op.name == "tensor.concat", rotary_matches)]
