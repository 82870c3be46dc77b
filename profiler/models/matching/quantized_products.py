"""Reading the factors of a contraction through the ops that dequantise them."""

from dataclasses import dataclass

from ...core.sizes import Size
from ...emitters.layouts import Layout
from ..graph.expressions import LOAD
from ..graph.graph import Graph, View
from ..graph.ir import Op, element_of
from .dequantizing import Quantized, quantized_in, through_dequantizing
from .factors import WIDENINGS, factors_of
from .products import Contraction, matmul_sizes, product_nest


@dataclass(frozen=True)
class QuantizedContraction:
    """A contraction whose right factor is quantised. At least one form of the left is known."""

    lhs: Quantized | None
    floats: View | None
    """The left factor in f32, as the op reads it."""
    rhs: Quantized
    loops: Contraction
    sizes: dict[str, Size]
    frame: Layout
    combiner: str


def quantized_product(graph: Graph, op: Op) -> QuantizedContraction | None:
    nest = product_nest(graph, op)
    *factors, combiner = factors_of(graph, op, nest.views, through_dequantizing(graph))
    lhs, rhs = map(quantized_in, factors)
    if lhs and (not rhs or graph.is_constant(lhs.values.base)):
        lhs, rhs = rhs, lhs
    is_plain = all(node.op in (LOAD, *WIDENINGS) for each in factors for node in each.walk())
    if not rhs or (is_plain and element_of(op.result) == "i32"):
        return None  # It is an ordinary matmul.
    loads = (each for each in factors_of(graph, op, nest.views)[:2] if each.op == LOAD)
    views = (each.loaded for each in loads if each.element == "f32")
    floats = next((view for view in views if not graph.is_constant(view.base)), None)
    left = lhs.values if lhs else floats
    if not left:
        return None
    loops = Contraction.of(nest, left.layout, rhs.values.layout)
    frame = loops.along(View(op.result, nest.views[-1].layout), "bmn").layout
    return QuantizedContraction(lhs, floats, rhs, loops, matmul_sizes(nest, loops), frame, combiner)
