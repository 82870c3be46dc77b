"""What the matchers of products share: telling them apart, and naming their loops."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

from ...core.sizes import Size, count_of, variables_of
from ...emitters.layouts import Layout
from ...operations.matmul import Matmul
from ..graph.affine import linear_maps
from ..graph.expressions import UnreadableError
from ..graph.graph import Graph, LoopNest, View
from ..graph.ir import Op
from .factors import is_sum_of_products


class Family(StrEnum):
    """What a product is as the model writes it, which is what `--search-op` selects by."""

    MATMUL = "matmul"
    BMM = "bmm"
    CONV = "conv"
    OTHER = "other"


def family_of(graph: Graph, op: Op) -> Family | None:
    """Return None for an op that is no product."""
    if op.name.startswith("iree_linalg_ext.") and op.name.endswith("attention"):
        return Family.OTHER
    if not is_sum_of_products(graph, op):
        return None
    if "mmt4d" in op.name:
        return Family.OTHER
    maps = linear_maps(op) or []
    if "conv" in op.name or any(len(terms) > 1 for each in maps for terms, _ in each):
        return Family.CONV
    loops = [{loop for terms, _ in each for loop, _ in terms} for each in maps]
    return Family.BMM if loops and loops[0] & loops[1] & loops[-1] else Family.MATMUL


def is_matmul(graph: Graph, op: Op) -> bool:
    return family_of(graph, op) in (Family.MATMUL, Family.BMM)


def is_convolution(graph: Graph, op: Op) -> bool:
    return family_of(graph, op) == Family.CONV


@dataclass(frozen=True)
class Contraction:
    """The loops that make up each of a matmul's sizes."""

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


def product_nest(graph: Graph, op: Op) -> LoopNest:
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


def matmul_of(
    sizes: Mapping[str, Size], loops: Contraction, has_constant_rhs: bool, **fields: Any
) -> Matmul:
    """Weights count as constant only if their batch is static."""
    kind = Matmul.implied_kind(has_batch=bool(loops.b), has_slices=False)
    is_constant = has_constant_rhs and isinstance(sizes["batch"], int)
    return Matmul.sized(kind, **sizes, constant_weights=is_constant, **fields)


def matmul_sizes(nest: LoopNest, loops: Contraction) -> dict[str, Size]:
    groups = {"batch": loops.b, "m": loops.m, "n": loops.n, "k": loops.k}
    sizes = {name: count_of(nest.sizes[loop] for loop in own) for name, own in groups.items()}
    if variables_of([sizes["n"], sizes["k"]]):
        raise UnreadableError("its columns or its depth are dynamic")
    return sizes
