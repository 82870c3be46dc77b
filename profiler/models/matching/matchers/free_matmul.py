"""The matcher of f32 products whose columns or depth are dynamic."""

from collections.abc import Container, Iterator

from ....core.sizes import count_of, variables_of
from ....emitters.epilogue import Epilogue
from ....operations.free_matmul import FreeMatmul
from ...graph.graph import Graph, View
from ...graph.ir import Op, element_of
from ..factors import factors_of, plain_factor
from ..match import Match, Reading, layout_of_value
from ..products import Contraction, is_matmul, product_nest


def _is_free(graph: Graph, op: Op) -> bool:
    nest = graph.nest(op) if is_matmul(graph, op) else None
    if nest is None or {element_of(each) for each in op.operands} != {"f32"}:
        return False
    loops = Contraction.of(nest, nest.views[0].layout, nest.views[1].layout)
    return bool(variables_of(nest.sizes[loop] for loop in (*loops.n, *loops.k)))


def free_matmul_matches(graph: Graph, op: Op, taken: Container[Op]) -> Iterator[Match]:
    nest = product_nest(graph, op)
    *factors, _ = factors_of(graph, op, nest.views)
    lhs, rhs = (plain_factor(factor).loaded for factor in factors)
    loops = Contraction.of(nest, lhs.layout, rhs.layout)
    operands = loops.along(lhs, "bmk"), loops.along(rhs, "bkn")
    if not graph.is_filled_with(op.operands[-1], 0) or not all(map(graph.is_whole, operands)):
        return
    groups = {"batch": loops.b, "m": loops.m, "n": loops.n, "k": loops.k}
    sizes = {name: count_of(nest.sizes[loop] for loop in own) for name, own in groups.items()}
    frame = loops.along(View(op.result, nest.views[-1].layout), "bmn").layout
    operation = FreeMatmul.sized(FreeMatmul.kinds[0], **sizes)
    yield Match(operation, Epilogue(), operands, op.result, layout_of_value(frame), frozenset([op]))


READINGS = [Reading("free_matmul", 1.5, _is_free, free_matmul_matches)]
