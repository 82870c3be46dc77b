"""The elementwise ops that follow an op, as far as they can be done in its dispatch."""

import heapq
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ...emitters.epilogue import IDENTITIES, Epilogue
from ...emitters.layouts import Layout
from ...operations.base import Operation
from ..graph.expressions import SOFTMAX, Expressions, Node, UnreadableError
from ..graph.graph import Graph, View
from ..graph.ir import Op, Value, element_of, name_of_producer, producer, users_of
from ..graph.sizes import RESHAPES
from .dequantizing import through_dequantizing
from .factors import only_widens
from .match import Match, epilogue_with_operands, layout_of_value
from .step_functions import NARROWED_MARK

# Longer chains gain little, and every kernel repeats its epilogue many times.
_MOST_OPS = 64
_MOST_OPERANDS = 8


@dataclass(frozen=True)
class Region:
    """Connected ops, of whose values only `result` is used outside."""

    ops: frozenset[Op]
    result: Value


def regions_after(
    graph: Graph, seed: Op, taken: Container[Op], *, reduces: bool = False
) -> list[Region]:
    """Return the regions that begin with `seed`, the largest first."""
    ops, live, found = set[Op](), set[Value](), []
    waiting = [graph.places[seed]]
    while waiting and len(ops) < _MOST_OPS:
        op = graph.ops[heapq.heappop(waiting)]
        if op in ops:
            continue
        if ops and (op in taken or op.block != seed.block or not _can_join(graph, op, reduces)):
            break
        ops.add(op)
        live = {v for v in (*live, *op.results) if any(u not in ops for u in users_of(v))}
        users = [user for result in op.results for user in users_of(result)]
        if len(live) == 1 and live <= set(op.results):
            found.append(Region(frozenset(ops), next(iter(live))))
        if not all(user in graph.places for user in users):
            break
        for user in users:
            heapq.heappush(waiting, graph.places[user])
    return found[::-1]


def _can_join(graph: Graph, op: Op, reduces: bool) -> bool:
    if op.name in RESHAPES:
        return graph.copied_view(op.result) is not None
    if _stays_narrow(graph, op):
        return False
    return graph.is_elementwise(op) or (reduces and is_reduction(graph, op))


def _stays_narrow(graph: Graph, op: Op) -> bool:
    """Tell whether the op widens what its reader takes narrow: a value that we narrowed, or the
    heads of an attention in bf16."""
    element = element_of(op.operands[0]) if len(op.operands) else ""
    is_moved = element == "bf16" and name_of_producer(op.operands[0]) == "linalg.transpose"
    if is_moved and only_widens(graph, op):
        return True
    return element in ("i8", "bf16") and NARROWED_MARK in str(op.location)


def is_reduction(graph: Graph, op: Op) -> bool:
    """Tell whether the op reduces a single input."""
    if op.name == SOFTMAX:
        return graph.shape(op.result) is not None
    nest = graph.nest(op) if op.name.startswith("linalg.") else None
    return nest is not None and bool(nest.reduced) and len(op.operands) == len(op.results) + 1


def with_producers(graph: Graph, region: Region, taken: Container[Op]) -> frozenset[Op]:
    """Add to a region's ops the elementwise ops before it that nothing else uses."""
    ops, waiting = set(region.ops), sorted(region.ops, key=graph.places.__getitem__)
    while waiting and len(ops) < _MOST_OPS:
        for value in waiting.pop().operands:
            op = producer(value)
            if op is None or op in ops or op in taken or graph.is_constant(value):
                continue
            if _can_join(graph, op, reduces=False) and ops >= set(users_of(value)):
                ops.add(op)
                waiting.append(op)
    return frozenset(ops)


def frames_in(graph: Graph, ops: Iterable[Op], root: View) -> dict[Value, Layout]:
    """Return where the root's elements end up in each value that has just as many."""
    frames = {root.base: root.layout}
    for op in sorted(ops, key=graph.places.__getitem__):
        if (
            len(op.results) != 1
            or op.result in frames
            or graph.count(op.result) != graph.count(root.base)
        ):
            continue
        nest = graph.nest(op) if graph.is_elementwise(op) else None
        for place, value in enumerate(op.operands):
            if value in frames:
                read = nest.over_result(place) if nest else Layout.dense(graph.shape(value) or ())
                if graph.is_whole(View(value, read)) and (
                    frame := frames[value].through(read.inverse())
                ):
                    frames[op.result] = frame
                    break
    return frames


Prologue = Callable[[Expressions], tuple[Node, Node]]
"""Gives the accumulator, and the expression that turns it into the op's sum."""


@dataclass(frozen=True)
class Fusion:
    """An op with the epilogue that follows it."""

    epilogue: Epilogue
    operands: tuple[View, ...]
    result: Value
    frame: Layout
    ops: frozenset[Op]

    def match(self, operation: Operation, *inputs: View) -> Match:
        operands, layout = (*inputs, *self.operands), layout_of_value(self.frame)
        return Match(operation, self.epilogue, operands, self.result, layout, self.ops)


def fuse(
    graph: Graph,
    op: Op,
    frame: Layout,
    combiner: str,
    taken: Container[Op],
    start: Prologue | None = None,
) -> Fusion:
    """Read the longest epilogue after an op that accumulates into its last operand with `combiner`,
    if it has one, and whose result has this frame."""
    root, regions = View(op.result, frame), regions_after(graph, op, taken)
    frames = frames_in(graph, regions[0].ops, root) if regions else {}
    # What has been quantised stays so, and its readers take the integers.
    regions.sort(key=lambda region: element_of(region.result) != "i8")
    dequantizes, element = through_dequantizing(graph), element_of(op.result)
    for region in [*regions, Region(frozenset([op]), op.result)]:
        own = frames.get(region.result) if region.result != op.result else frame
        if own is None or element_of(region.result) == "i1" or graph.copied_view(region.result):
            continue
        nodes = Expressions(graph, partial(_is_expanded, graph, region.ops - {op}, dequantizes))
        with suppress(UnreadableError):
            main = total = nodes.accumulator(element)
            if start:
                main, total = start(nodes)
            initial = combiner and nodes.of(View(op.operands[len(op.operands) - 1], frame))
            if initial and initial.number != IDENTITIES[combiner]:
                total = nodes.node(combiner, [total, initial], element)
            nodes.define(root, total)
            result = nodes.of(View(region.result, own))
            epilogue, views = epilogue_with_operands(result, main)
            bases = {producer(view.base) for view in views}
            if len(views) <= _MOST_OPERANDS and not bases & region.ops and main in result.walk():
                return Fusion(epilogue, views, region.result, own, region.ops)
    raise UnreadableError("its initial accumulator cannot be read")


def _is_expanded(
    graph: Graph, inside: Container[Op], dequantizes: Callable[[Op], bool], op: Op
) -> bool:
    """Dequantising is expanded too, so that a residual is read as its stored integers."""
    return op in inside or (dequantizes(op) and not graph.is_constant(op.result))
