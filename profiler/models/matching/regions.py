"""The elementwise ops that follow an op, as far as they can be done in its dispatch."""

import heapq
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...emitters.epilogue import IDENTITIES, Epilogue
from ...emitters.layouts import Layout
from ...operations.base import Operation
from ..graph.expressions import SOFTMAX, Expressions, Node, UnreadableError, epilogue_from
from ..graph.graph import Graph, View
from ..graph.ir import element_of, producer, users_of
from ..graph.sizes import RESHAPES
from .dequantizing import through_dequantizing
from .match import Match, fused_operands, layout_of_value

# Longer chains gain little, and every kernel repeats its epilogue many times.
_MOST_OPS = 64
_MOST_OPERANDS = 8


@dataclass(frozen=True)
class Region:
    """Nothing but `result` is used outside it."""

    ops: frozenset[Any]
    result: Any


def regions_after(
    graph: Graph, seed: Any, taken: Container[Any], *, reduces: bool = False
) -> list[Region]:
    """Those that begin with `seed`, the largest first."""
    ops, live, found = set[Any](), set[Any](), []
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


def _can_join(graph: Graph, op: Any, reduces: bool) -> bool:
    if op.name in RESHAPES:
        return graph.copied_view(op.result) is not None
    return graph.is_elementwise(op) or (reduces and is_reduction(graph, op))


def is_reduction(graph: Graph, op: Any) -> bool:
    """Of one input."""
    if op.name == SOFTMAX:
        return graph.shape(op.result) is not None
    nest = graph.nest(op) if op.name.startswith("linalg.") else None
    return nest is not None and bool(nest.reduced) and len(op.operands) == len(op.results) + 1


def with_producers(graph: Graph, region: Region, taken: Container[Any]) -> frozenset[Any]:
    """With the elementwise ops before it that nothing else uses."""
    ops, waiting = set(region.ops), sorted(region.ops, key=graph.places.__getitem__)
    while waiting and len(ops) < _MOST_OPS:
        for value in waiting.pop().operands:
            op = producer(value)
            is_free = op is not None and op not in ops and op not in taken
            if (
                is_free
                and not graph.is_constant(value)
                and _can_join(graph, op, False)
                and ops >= set(users_of(value))
            ):
                ops.add(op)
                waiting.append(op)
    return frozenset(ops)


def frames_in(graph: Graph, ops: Iterable[Any], root: View) -> dict[Any, Layout]:
    """Where the root's elements end up, in each value that has just as many."""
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


Start = Callable[[Expressions], tuple[Node, Node]]
"""Gives the operation's own value, and the op's result as it follows from that."""


@dataclass(frozen=True)
class Fusion:
    epilogue: Epilogue
    operands: tuple[View, ...]
    result: Any
    frame: Layout
    ops: frozenset[Any]

    def match(self, operation: Operation, *inputs: View) -> Match:
        operands, layout = (*inputs, *self.operands), layout_of_value(self.frame)
        return Match(operation, self.epilogue, operands, self.result, layout, self.ops)


def fuse(graph: Graph, op: Any, frame: Layout, start: Start, taken: Container[Any]) -> Fusion:
    """The longest epilogue that can be read, after an op whose result has this frame."""
    root, regions = View(op.result, frame), regions_after(graph, op, taken)
    frames = frames_in(graph, regions[0].ops, root) if regions else {}
    # What has been quantised stays so, and its readers take the integers.
    regions.sort(key=lambda region: element_of(region.result) != "i8")
    dequantizes = through_dequantizing(graph)
    for region in [*regions, Region(frozenset([op]), op.result)]:
        own = frames.get(region.result) if region.result != op.result else frame
        if own is None or element_of(region.result) == "i1" or graph.copied_view(region.result):
            continue
        inside = region.ops - {op}
        expressions = Expressions(graph, partial(_is_spelled_out, graph, inside, dequantizes))
        with suppress(UnreadableError):
            main, first = start(expressions)
            expressions.define(root, first)
            result = expressions.of(View(region.result, own))
            fused = fused_operands(result, main)
            bases = {producer(view.base) for _, view in fused.values()}
            if len(fused) <= _MOST_OPERANDS and not bases & region.ops and main in result.walk():
                epilogue = epilogue_from(
                    result, main, {node: each for node, (each, _) in fused.items()}
                )
                views = tuple(view for _, view in fused.values())
                return Fusion(epilogue, views, region.result, own, region.ops)
    raise UnreadableError("what it starts from cannot be read")


def _is_spelled_out(
    graph: Graph, inside: Container[Any], dequantizes: Callable[[Any], bool], op: Any
) -> bool:
    """A residual is read as the integers that it is stored as."""
    return op in inside or (dequantizes(op) and not graph.is_constant(op.result))


def from_initial_value(
    graph: Graph, op: Any, frame: Layout, combiner: str, sums: Start | None = None
) -> Start:
    """An op that accumulates combines its sums with its last operand."""
    initial, element = View(op.operands[len(op.operands) - 1], frame), element_of(op.result)

    def start(expressions: Expressions) -> tuple[Node, Node]:
        main, total = sums(expressions) if sums else [expressions.node("sums", (), element)] * 2
        first = expressions.of(initial)
        if first.number == IDENTITIES[combiner]:
            return main, total
        return main, expressions.node(combiner, [total, first], element)

    return start
