"""Reading a contraction as a matmul."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from ...core.arrays import NUMPY_TYPES
from ...core.sizes import Size, count_of, lowest, variables_of
from ...emitters.layouts import Layout
from ...operations.epilogues import nearest_steps
from ...operations.matmul import Matmul
from ...operations.product import NARROW_WEIGHTS
from ..graph.expressions import UnreadableError
from ..graph.graph import Graph, LoopNest, View
from ..graph.ir import element_of
from .factors import factors_of, only_widens, plain_factor, type_fields_of, values_of
from .match import BATCH, Match
from .regions import from_initial_value, fuse

# With so few rows a product is bound by its weights' bytes, and these many do not stay cached.
_FEW_ROWS, _MANY_WEIGHTS = 4, 1 << 16


@dataclass(frozen=True)
class Contraction:
    """The loops of each of a matmul's sizes."""

    b: list[int]
    m: list[int]
    n: list[int]
    k: list[int]

    @classmethod
    def of(cls, nest: LoopNest, lhs: Layout, rhs: Layout) -> Self:
        kept = nest.loops_of(-1)
        m = [loop for loop in kept if not rhs.varies_along(loop)]
        n = [loop for loop in kept if loop not in m and not lhs.varies_along(loop)]
        return cls([loop for loop in kept if loop not in m + n], m, n, nest.reduced)

    def along(self, view: View, dims: str) -> View:
        return View(view.base, view.layout.grouped(getattr(self, dim) for dim in dims))


def product_nest(graph: Graph, op: Any) -> LoopNest:
    nest = graph.nest(op)
    if nest is None:
        is_sized = all(graph.shape(value) is not None for value in op.operands)
        raise UnreadableError(
            "it is empty, or its indices are not sums of loops"
            if is_sized
            else "its shapes are not known; --dim gives the inputs their sizes or ranges"
        )
    if not graph.is_whole(View(op.result, nest.over_result(-1))):
        raise UnreadableError("it writes only a part of its result")
    return nest


def is_contraction(nest: LoopNest) -> bool:
    return all(len(terms) < 2 for indices in nest.maps for terms, _ in indices)


def matmul_matches(graph: Graph, op: Any, taken: Container[Any]) -> Iterator[Match]:
    """Through the ops that only prepare its operands, and then as it is written."""
    nest, problem, has_any = product_nest(graph, op), None, False
    plain = factors_of(graph, op, nest.views, lambda _: False)
    *through, combiner = factors_of(graph, op, nest.views, partial(only_widens, graph))
    (wide_left, wide_right), (left, right) = (
        [plain_factor(f).loaded for f in each[:2]] for each in (through, plain)
    )
    readings = [(wide_left, wide_right), (left, wide_right), (left, right), tuple(nest.views[:2])]
    for lhs, rhs in dict.fromkeys(readings):
        try:
            match = _matmul(graph, op, nest, (lhs, rhs), combiner, taken)
        except UnreadableError as error:
            problem = error
            continue
        has_any, match = True, replace(match, is_as_written=(lhs, rhs) == readings[-1])
        yield from _narrowed(graph, replace(match, is_as_written=False))
        yield match
    if problem and not has_any:
        raise problem


def _matmul(
    graph: Graph,
    op: Any,
    nest: LoopNest,
    views: tuple[View, View],
    combiner: str,
    taken: Container[Any],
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
    fusion = fuse(graph, op, frame, from_initial_value(graph, op, frame, combiner), taken)
    operation = Matmul.sized(
        Matmul.implied_kind(has_batch=bool(loops.b), has_slices=False),
        **matmul_sizes(nest, loops),
        layout=left + right,
        **type_fields_of(*map(element_of, (lhs.base, rhs.base, op.result))),
        constant_weights=graph.is_constant(rhs.base) and isinstance(frame.shape[BATCH], int),
        tail=nearest_steps(fusion.epilogue, element_of(op.result)),
    )
    return fusion.match(operation, first, second)


def matmul_sizes(nest: LoopNest, loops: Contraction) -> dict[str, Size]:
    groups = {"batch": loops.b, "m": loops.m, "n": loops.n, "k": loops.k}
    sizes = {name: count_of(nest.sizes[loop] for loop in own) for name, own in groups.items()}
    if variables_of([sizes["n"], sizes["k"]]):
        raise UnreadableError("its columns or its depth are dynamic")
    return sizes


def _narrowed(graph: Graph, match: Match) -> Iterator[Match]:
    """Weights that were trained in 16 bits lose nothing by being kept so."""
    operation = match.operation
    assert isinstance(operation, Matmul)
    is_streamed = (
        lowest(operation.size("m")) <= _FEW_ROWS and operation.n * operation.k >= _MANY_WEIGHTS
    )
    if not is_streamed or operation.rhs_type != "f32" or not operation.constant_weights:
        return
    if graph.is_shared(match.operands[1]):  # It has one layout for all its readers.
        return
    weights = values_of(graph, graph.dense_view(match.operands[1].base))
    for element in NARROW_WEIGHTS[::-1] if weights is not None else ():
        assert weights is not None
        with np.errstate(over="ignore"):
            parts = (weights[:64], weights)  # Most fail at once.
            if all(
                (part.astype(NUMPY_TYPES[element]).astype(np.float32) == part).all()
                for part in parts
            ):
                yield replace(match, operation=replace(operation, weight_type=element))
                return
