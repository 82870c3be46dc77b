"""The matcher of dynamic quantisation, which reads back from the op that stores the integers."""

from collections.abc import Container, Iterator
from dataclasses import replace

from ....core.sizes import Size, count_of
from ....emitters.layouts import Layout
from ....operations.quantize import Quantize
from ...graph.expressions import SOFTMAX, Expressions
from ...graph.graph import Graph, View
from ...graph.ir import Op, body_of, defining_op, element_of, producer, users_of
from ...graph.sizes import RESHAPES
from ..match import Match, Reading, epilogue_with_operands
from ..regions import is_reduction
from ..step_functions import NARROWED_MARK

_EXTREMES = ("arith.maximumf", "arith.minimumf")
_FURTHEST = 48


def quantize_matches(graph: Graph, op: Op, taken: Container[Op]) -> Iterator[Match]:
    ops, lengths = _from_extremes(graph, op, taken)
    shape, count = graph.shape(op.result) or (), graph.count(op.result)
    if not shape or not isinstance(shape[-1], int) or lengths not in ({count}, {shape[-1]}):
        return
    (length,), rows = lengths, count_of(shape[:-1])
    groups = 1 if length == count else rows
    if groups == rows:
        ops = _with_smoothing(graph, ops, taken)
    nodes = Expressions(graph, ops.__contains__)
    result = nodes.of(View(op.result, Layout.dense((1, groups, length))))
    outside = {v for each in ops - {op} for v in each.results if not ops.issuperset(users_of(v))}
    further = sorted(outside, key=lambda value: graph.places[defining_op(value)])
    for value in further:
        later = (user for user in users_of(value) if user not in ops)
        if graph.count(value) != groups or any(
            graph.places.get(u, 0) < graph.places[op] for u in later
        ):
            return
    by_group = Layout.of([[], [(groups, 1)], [(length, 0)]])
    kept = [nodes.of(View(value, by_group)) for value in further]
    loads = result.loads()
    varying = [each for each in loads if not graph.is_constant(each.loaded.base)]
    if len(varying) != 1 or varying[0].element != "f32" or not set(kept) <= set(result.walk()):
        return
    source = varying[0].loaded
    if source.layout.is_broadcast or not all(graph.is_whole(each.loaded) for each in loads):
        return
    is_per_tensor = length == count and (rows != 1 or len(further) > 1)
    kind = "dynamic_quantize" if is_per_tensor else "block_quantize"
    operation = Quantize.sized(kind, rows=rows, length=shape[-1])
    epilogue, views = epilogue_with_operands(result, varying[0], kept)
    layout = Layout.dense([count or 0])
    match = Match(operation, epilogue, (source, *views), op.result, layout, ops)
    yield replace(match, further_results=tuple(further))


def _with_smoothing(graph: Graph, ops: frozenset[Op], taken: Container[Op]) -> frozenset[Op]:
    """Add the op that moves and scales each channel of a narrowed product's activation."""
    for value in {value for each in ops for value in each.operands}:
        op = producer(value)
        if not op or op in ops or op in taken or not graph.is_elementwise(op):
            continue
        is_smoothing = NARROWED_MARK in str(op.location) and not graph.copied_view(value)
        if is_smoothing and not graph.is_constant(value) and ops.issuperset(users_of(value)):
            return ops | {op}
    return ops


def _stores_bytes(graph: Graph, op: Op) -> bool:
    return graph.is_elementwise(op) and element_of(op.result) == "i8"


def _from_extremes(graph: Graph, op: Op, taken: Container[Op]) -> tuple[frozenset[Op], set[Size]]:
    """Return the ops from the nearest maxima and minima to `op`, and how many elements each of
    those reductions covers."""
    ops, lengths, seen = set[Op](), set[Size](), dict[Op, bool]()

    def leads_back(each: Op | None) -> bool:
        if each is None or each in taken or len(seen) > _FURTHEST or not len(each.results):
            return False
        if each not in seen:
            seen[each] = False
            if is_reduction(graph, each) and each.name != SOFTMAX:
                nest = graph.nest(each)
                if nest and any(inner.name in _EXTREMES for inner in body_of(each)):
                    seen[each] = True
                    lengths.add(count_of(nest.sizes[loop] for loop in nest.reduced))
                    before = producer(each.operands[0])
                    if (
                        before
                        and graph.is_elementwise(before)
                        and body_of(before)[0].name == "math.absf"
                    ):
                        ops.add(before)
            elif each.name in RESHAPES or graph.is_elementwise(each):
                operands = (v for v in each.operands if not graph.is_constant(v))
                # Every operand is followed, since each adds its ops.
                followed = [leads_back(producer(value)) for value in operands]
                seen[each] = any(followed)
            if seen[each]:
                ops.add(each)
        return seen[each]

    leads_back(op)
    return frozenset(ops), lengths


READINGS = [Reading("quantize", 0.5, _stores_bytes, quantize_matches)]
