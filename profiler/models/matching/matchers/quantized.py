"""The matcher of matmuls and convolutions whose factors are both quantised to 8 bits."""

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import replace
from math import nan

from ....core.elements import BITS, is_float, middle_of
from ....core.sizes import highest
from ....emitters.builder import conversion
from ....emitters.layouts import Layout
from ....operations.conv import Conv
from ....operations.epilogues import nearest_steps
from ....operations.product import Product, type_fields
from ....operations.quantized import QuantizedProduct
from ...graph.expressions import Expressions, Node, UnreadableError
from ...graph.graph import Graph, View
from ...graph.ir import Op, element_of
from ..dequantizing import Quantized, quantized_in, through_dequantizing
from ..factors import factors_of
from ..match import COLUMNS, Match, Reading
from ..products import is_convolution, is_matmul, matmul_of, product_nest
from ..quantized_products import quantized_product
from ..regions import fuse
from ..windows import window_operands


def quantized_matmul_matches(graph: Graph, op: Op, taken: Container[Op]) -> Iterator[Match]:
    found = quantized_product(graph, op)
    if not found or not found.lhs:
        return
    lhs, rhs, loops, sizes = found.lhs, found.rhs, found.loops, found.sizes
    if any(_varies(each, loops.k) for side in (lhs, rhs) for each in (side.scale, side.zero)):
        return
    product = matmul_of(sizes, loops, graph.is_constant(rhs.values.base), **type_fields("i8"))
    sides = (
        replace(lhs, values=loops.along(lhs.values, "bmk")),
        replace(rhs, values=loops.along(rhs.values, "bkn")),
    )

    def over_frame(layout: Layout) -> Layout:
        return layout.grouped([loops.b, loops.m, loops.n])

    yield _integer(graph, op, product, sides, over_frame, found.frame, found.combiner, taken)


def _varies(node: Node | None, axes: Iterable[int]) -> bool:
    loads = node.loads() if node else []
    return any(each.loaded.layout.varies_along(axis) for axis in axes for each in loads)


def quantized_conv_matches(graph: Graph, op: Op, taken: Container[Op]) -> Iterator[Match]:
    nest, padding = product_nest(graph, op), 0.0
    if element_of(op.operands[0]) == "i8":  # Then it is padded with its zero point.
        own = quantized_in(factors_of(graph, op, nest.views)[0])
        if not own or not own.zero:
            return
        # The pad value is the zero point as a signed byte. NaN equals nothing, so no padding is
        # recognised if the zero point is not a literal.
        padding = nan if own.zero.number is None else (own.zero.number + 128) % 256 - 128
    found = window_operands(graph, op, nest, padding)
    views = [found.image, found.filters, *nest.views[2:]]
    *factors, combiner = factors_of(graph, op, views, through_dequantizing(graph))
    image, filters = map(quantized_in, factors)
    window = found.sliding.window
    if not image or not filters or window.is_spread or window.rank > 2:
        return
    uniform = ((image, range(4)), (filters, range(3)))
    if any(_varies(each, axes) for side, axes in uniform for each in (side.scale, side.zero)):
        return
    _, rows, n = found.frame.shape
    is_constant = graph.is_constant(filters.values.base)
    product = Conv.of(
        found.sliding,
        highest(n),
        **type_fields("i8"),
        constant_weights=is_constant,
    )

    def over_frame(layout: Layout) -> Layout:
        columns = layout.axes[-1] if layout.axes and layout.varies_along(-1) else [(n, 0)]
        return Layout.of([[], [(rows, 0)], columns], layout.offset)

    match = _integer(graph, op, product, (image, filters), over_frame, found.frame, combiner, taken)
    yield replace(match, in_place=found.in_place)


def _integer(
    graph: Graph,
    op: Op,
    product: Product,
    sides: tuple[Quantized, Quantized],
    relayout: Callable[[Layout], Layout],
    frame: Layout,
    combiner: str,
    taken: Container[Op],
) -> Match:
    """`relayout` takes a scale or a zero point from the space of its factor to the frame."""
    element = element_of(op.result)
    operands, known = list[View](), list[int | None]()
    for side, own_axes in zip(sides, ([], [COLUMNS]), strict=True):
        if BITS[side.element] != 8 or not graph.is_whole(side.values):
            raise UnreadableError("it reads only a part of an operand")
        zero, _ = side.zero_as(graph, [side.element])
        operands.append(side.values)
        known.append(None if isinstance(zero, View) else int(zero))
        if isinstance(zero, View):
            layout = relayout(zero.layout)
            if any(layout.varies_along(axis) for axis in range(3) if axis not in own_axes):
                raise UnreadableError("its zero points differ from row to row")
            operands.append(View(zero.base, layout.grouped([axis] for axis in own_axes)))

    def start(nodes: Expressions) -> tuple[Node, Node]:
        total = main = nodes.accumulator("i32")
        for name, wide in conversion("i32", element):
            total = nodes.node(name, [total], wide)
        scales = [nodes.moved(side.scale, relayout) for side in sides if side.scale]
        if any(scale.element != element for scale in scales) or element in ("f16", "bf16"):
            raise UnreadableError("its scales are narrower than its accumulators")
        scales = [nodes.node("arith.mulf", scales, element)] if scales[1:] else scales
        return main, nodes.node("arith.mulf", [total, *scales], element) if scales else total

    fusion = fuse(graph, op, frame, combiner, taken, start)
    stored = element_of(fusion.result)
    result = "f32" if is_float(stored) else "i32"
    steps = nearest_steps(fusion.epilogue, result)
    implied = ["scale"]  # Every quantised product scales, and one that requantises also clamps.
    if stored == "i8":
        result, steps = sides[0].element, nearest_steps(fusion.epilogue, "f32")
        implied.append("relu")
    operation = QuantizedProduct.of(
        product,
        *(side.element for side in sides),
        result,
        has_rhs_zero=known[1] != middle_of(sides[1].element),
        tail=tuple(step for step in steps if step not in implied),
        known_zeros=tuple(known),
    )
    return replace(fusion.match(operation, *operands), is_as_written=False)


READINGS = [
    Reading("integer_matmul", 0.3, is_matmul, quantized_matmul_matches),
    Reading("integer_conv", 0.3, is_convolution, quantized_conv_matches),
]
