"""Reading elementwise ops and reductions along rows as one program, for the row operations."""

from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import partial
from itertools import product

from ...core.sizes import Size, lowest
from ...emitters.epilogue import Epilogue
from ...emitters.layouts import Layout
from ...operations.base import Operation
from ..graph.expressions import SOFTMAX, Expressions, UnreadableError
from ..graph.graph import Graph, View
from ..graph.ir import Op, integer_attribute, producer
from .match import Match, epilogue_with_operands, layout_of_value
from .regions import regions_after, with_producers


def row_matches(
    graph: Graph, op: Op, taken: Container[Op], name: Callable[[Size, int, Epilogue], Operation]
) -> Iterator[Match]:
    """Match the largest program whose first reduction is `op`. `name` gets the number of rows,
    their length and the program, and gives the operation or raises `UnreadableError`."""
    if op.name == SOFTMAX:
        along, whole = [integer_attribute(op, "dimension")], graph.dense_view(op.result).layout
    else:
        nest = graph.nest(op)
        assert nest
        along, whole = nest.reduced, nest.views[0].layout
    read = whole.grouped(
        [[], [axis for axis in range(len(whole.axes)) if axis not in along], along]
    )
    _, rows, length = read.shape
    if not isinstance(length, int) or lowest(rows) < 1:
        return
    for region in regions_after(graph, op, taken, reduces=True):
        if graph.count(region.result) != rows * length or graph.copied_view(region.result):
            continue
        ops = with_producers(graph, region, taken)
        # A frame that is guessed wrongly makes the program unreadable, never wrong.
        for frame, inside in product(
            dict.fromkeys([read, Layout.dense(read.shape)]), (ops, region.ops)
        ):
            with suppress(UnreadableError):
                yield row_program(
                    graph, inside, View(region.result, frame), partial(name, rows, length)
                )
                return


def row_program(
    graph: Graph, ops: frozenset[Op], view: View, name: Callable[[Epilogue], Operation]
) -> Match:
    """Read `ops` as the program that computes `view`, which is [batch, row, column]. `name` gives
    the operation that the program is, or raises `UnreadableError`."""
    result = Expressions(graph, ops.__contains__).of(view)
    loads = result.loads()
    main = next((node for node in loads if not node.loaded.layout.is_broadcast), None)
    if not main or main.element != "f32" or result.element == "i1" or not graph.is_whole(view):
        raise UnreadableError
    if any(producer(node.loaded.base) in ops or not graph.is_whole(node.loaded) for node in loads):
        raise UnreadableError
    epilogue, views = epilogue_with_operands(result, main)
    operands = (main.loaded, *views)
    return Match(name(epilogue), epilogue, operands, view.base, layout_of_value(view.layout), ops)
