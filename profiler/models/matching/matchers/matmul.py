"""The matcher of contractions that are matmuls, with or without a batch."""

from collections.abc import Container, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ....core.arrays import NUMPY_TYPES
from ....core.sizes import lowest
from ....operations.epilogues import nearest_steps
from ....operations.matmul import Matmul
from ....operations.product import NARROW_WEIGHTS
from ...graph.expressions import UnreadableError
from ...graph.graph import Graph, LoopNest, View
from ...graph.ir import Op, element_of
from ..factors import factors_of, only_widens, plain_factor, type_fields_of, values_of
from ..match import Match, Reading
from ..products import Contraction, is_matmul, matmul_of, matmul_sizes, product_nest
from ..regions import fuse

# With so few rows a product is bound by its weights' bytes, and these many do not stay cached.
FEW_ROWS, _MANY_WEIGHTS = 4, 1 << 16


def matmul_matches(graph: Graph, op: Op, taken: Container[Op]) -> Iterator[Match]:
    """Read the operands through the ops that only prepare them, and then as they are written."""
    nest, problem, has_any = product_nest(graph, op), None, False
    plain = factors_of(graph, op, nest.views)
    *through, combiner = factors_of(graph, op, nest.views, partial(only_widens, graph))
    narrow_left, narrow_right = (plain_factor(factor).loaded for factor in through)
    left, right = (plain_factor(factor).loaded for factor in plain[:2])
    as_written = nest.views[0], nest.views[1]
    pairs = [(narrow_left, narrow_right), (left, narrow_right), (left, right), as_written]
    for lhs, rhs in dict.fromkeys(pairs):
        try:
            match = _matmul(graph, op, nest, (lhs, rhs), combiner, taken)
        except UnreadableError as error:
            problem = error
            continue
        has_any = True
        yield from _narrowed(graph, replace(match, is_as_written=False))
        yield replace(match, is_as_written=(lhs, rhs) == as_written)
    if problem and not has_any:
        raise problem


def _matmul(
    graph: Graph,
    op: Op,
    nest: LoopNest,
    views: tuple[View, View],
    combiner: str,
    taken: Container[Op],
) -> Match:
    (lhs, rhs), out = views, View(op.result, nest.views[-1].layout)
    loops = Contraction.of(nest, lhs.layout, rhs.layout)
    if loops.m and loops.n and loops.along(out, "bnm").layout.is_dense:
        lhs, rhs, loops = rhs, lhs, Contraction.of(nest, rhs.layout, lhs.layout)

    def arranged(view: View, dims: str) -> tuple[str, View]:
        rows, columns = loops.along(view, f"b{dims}"), loops.along(view, f"b{dims[::-1]}")
        if not graph.is_whole(rows):
            raise UnreadableError("it reads only a part of an operand")
        return (
            ("n", columns) if columns.layout.is_dense and not rows.layout.is_dense else ("t", rows)
        )

    (left, first), (right, second) = arranged(lhs, "mk"), arranged(rhs, "kn")
    frame = loops.along(out, "bmn").layout
    fusion = fuse(graph, op, frame, combiner, taken)
    operation = matmul_of(
        matmul_sizes(nest, loops),
        loops,
        graph.is_constant(rhs.base),
        layout=left + right,
        **type_fields_of(*map(element_of, (lhs.base, rhs.base, op.result))),
        tail=nearest_steps(fusion.epilogue, element_of(op.result)),
    )
    return fusion.match(operation, first, second)


def _narrowed(graph: Graph, match: Match) -> Iterator[Match]:
    """Weights that were trained in 16 bits lose nothing by being kept so."""
    operation = match.operation
    assert isinstance(operation, Matmul)
    is_streamed = (
        lowest(operation.size("m")) <= FEW_ROWS and operation.n * operation.k >= _MANY_WEIGHTS
    )
    if not is_streamed or operation.rhs_type != "f32" or not operation.constant_weights:
        return
    if graph.is_shared(match.operands[1]):  # It has one layout for all its readers.
        return
    weights = values_of(graph, graph.dense_view(match.operands[1].base))
    if weights is None:
        return
    for element in reversed(NARROW_WEIGHTS):
        with np.errstate(over="ignore"):
            parts = (weights[:64], weights)  # Most fail at once.
            if all(
                (part.astype(NUMPY_TYPES[element]).astype(np.float32) == part).all()
                for part in parts
            ):
                yield replace(match, operation=replace(operation, weight_type=element))
                return


READINGS = [Reading("matmul", 1, is_matmul, matmul_matches)]
