"""Softmax, norms and channel scaling: programs that work on one row at a time."""

from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

from ...core.sizes import Size, lowest, variables_of
from ...emitters.epilogue import REDUCE, Epilogue
from ...emitters.layouts import Layout
from ...operations.base import Operation
from ...operations.channel_scale import ChannelScale
from ...operations.norm import Norm
from ...operations.softmax import Softmax
from ..graph.expressions import LOAD, SOFTMAX, Expressions, UnreadableError, epilogue_from
from ..graph.graph import Graph, View
from ..graph.ir import body_of, producer
from .match import Match, fused_operands, layout_of_value
from .regions import regions_after, with_producers

_ROOTS = ("math.rsqrt", "math.sqrt", "math.powf")


def row_matches(graph: Graph, op: Any, taken: Container[Any]) -> Iterator[Match]:
    """`op` is the program's first reduction."""
    if op.name == SOFTMAX:
        along, whole = [op.attributes["dimension"].value], graph.dense_view(op.result).layout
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
                yield _program(
                    graph, inside, View(region.result, frame), partial(_named, rows, length)
                )
                return


def _named(rows: Size, length: int, epilogue: Epilogue) -> Operation:
    reductions = [step.attribute for step in epilogue.steps if step.op == REDUCE]
    ops, sizes = {step.op for step in epilogue.steps}, {"rows": rows, "length": length}
    if "math.exp" in ops and "arith.addf" in reductions and any("max" in r for r in reductions):
        return Softmax.sized(Softmax.kinds[0], **sizes)
    if ops.isdisjoint(_ROOTS) or set(reductions) != {"arith.addf"}:
        raise UnreadableError
    adds = any(each.dims == "mn" for each in epilogue.operands)
    return Norm.sized(Norm.kinds[len(reductions) == 1], **sizes, adds_residual=adds)


def channel_scale_matches(graph: Graph, op: Any, taken: Container[Any]) -> Iterator[Match]:
    """An NCHW image times factors that the model computes."""
    nest = graph.nest(op)
    if (
        not nest
        or len(nest.sizes) != 4
        or [each.name for each in body_of(op)[:-1]] != ["arith.mulf"]
    ):
        return
    frame = graph.dense_view(op.result).layout.grouped([[0], [2, 3], [1]])
    images, rows, length = frame.shape
    if variables_of([rows, length]) or 1 in (rows, length):
        return
    operation = ChannelScale.sized(ChannelScale.kinds[0], images=images, rows=rows, length=length)
    match = _program(graph, frozenset([op]), View(op.result, frame), lambda _: operation)
    is_by_channel = [each.dims.removeprefix("b") for each in match.epilogue.operands] == ["n"]
    if is_by_channel and not graph.is_constant(match.operands[1].base):
        yield match


def _program(
    graph: Graph, ops: frozenset[Any], view: View, name: Callable[[Epilogue], Operation]
) -> Match:
    result = Expressions(graph, ops.__contains__).of(view)
    loads = [node for node in result.walk() if node.op == LOAD]
    main = next((node for node in loads if not node.loaded.layout.is_broadcast), None)
    if not main or main.element != "f32" or result.element == "i1" or not graph.is_whole(view):
        raise UnreadableError
    if any(producer(node.loaded.base) in ops or not graph.is_whole(node.loaded) for node in loads):
        raise UnreadableError
    fused = fused_operands(result, main)
    epilogue = epilogue_from(result, main, {node: each for node, (each, _) in fused.items()})
    operands = (main.loaded, *(own for _, own in fused.values()))
    return Match(name(epilogue), epilogue, operands, view.base, layout_of_value(view.layout), ops)
