"""Reading products of quantised values: as integer products, or as ones of weights in blocks."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import gcd, nan
from typing import Any

from ...core.arrays import NUMPY_TYPES
from ...core.elements import BITS, is_float, middle_of, range_of
from ...core.sizes import Size, highest
from ...emitters.builder import conversion
from ...emitters.layouts import Layout
from ...operations.block_matmul import BLOCKS, BlockMatmul, byte_type
from ...operations.conv import Conv
from ...operations.epilogues import nearest_steps
from ...operations.matmul import Matmul
from ...operations.product import Product, type_fields
from ...operations.quantized import QuantizedProduct
from ..graph.expressions import LOAD, Expressions, Node, UnreadableError
from ..graph.graph import Graph, View
from ..graph.ir import element_of
from .dequantizing import Quantized, quantized_in, through_dequantizing
from .factors import WIDENINGS, factors_of, values_of
from .match import COLUMNS, Match
from .products import Contraction, matmul_sizes, product_nest
from .regions import Fusion, from_initial_value, fuse
from .windows import FEW_CHANNELS, holds, sliding_of

Relayout = Callable[[Layout], Layout]
"""From the space that a factor was read in to the result's frame."""


def quantized_matmul_matches(graph: Graph, op: Any, taken: Container[Any]) -> Iterator[Match]:
    nest = product_nest(graph, op)
    *factors, combiner = factors_of(graph, op, nest.views, through_dequantizing(graph))
    sides = [quantized_in(factor) for factor in factors]
    if sides[0] and (not sides[1] or graph.is_constant(sides[0].values.base)):
        factors, sides = factors[::-1], sides[::-1]
    (lhs, rhs), is_plain = (
        sides,
        all(each.op == LOAD or each.op in WIDENINGS for f in factors for each in f.walk()),
    )
    if not rhs or (is_plain and element_of(op.result) == "i32"):
        return  # An ordinary matmul.
    plain = factors_of(graph, op, nest.views, lambda _: False)
    reals = [load.loaded for f in plain[:2] if (load := f).op == LOAD and load.element == "f32"]
    reals = [view for view in reals if not graph.is_constant(view.base)]
    if not lhs and not reals:
        return
    loops = Contraction.of(nest, (lhs.values if lhs else reals[0]).layout, rhs.values.layout)
    frame = loops.along(View(op.result, nest.views[-1].layout), "bmn").layout
    sizes, is_constant = matmul_sizes(nest, loops), graph.is_constant(rhs.values.base)
    if lhs and not any(
        _varies(each, loops.k) for side in (lhs, rhs) for each in (side.scale, side.zero)
    ):
        product = Matmul.sized(
            Matmul.implied_kind(has_batch=bool(loops.b), has_slices=False),
            **sizes,
            **type_fields("i8"),
            constant_weights=is_constant and isinstance(sizes["batch"], int),
        )
        moved = (
            replace(side, values=loops.along(side.values, dims))
            for side, dims in ((lhs, "bmk"), (rhs, "bkn"))
        )
        relayouts = [lambda layout: layout.grouped([loops.b, loops.m, loops.n])] * 2
        with suppress(UnreadableError):
            yield _integer(
                graph,
                op,
                product,
                list(zip(moved, relayouts, strict=True)),
                (frame, combiner),
                taken,
            )
    if is_constant and reals and not loops.b and element_of(op.result) == "f32":
        fusion = fuse(graph, op, frame, from_initial_value(graph, op, frame, combiner), taken)
        yield _in_blocks(graph, loops, sizes, (lhs, reals[0], rhs), fusion)


def _varies(node: Node | None, axes: Iterable[int]) -> bool:
    loads = [each.loaded for each in node.walk() if each.op == LOAD] if node else []
    return any(view.layout.varies_along(axis) for axis in axes for view in loads)


def quantized_conv_matches(graph: Graph, op: Any, taken: Container[Any]) -> Iterator[Match]:
    nest, padding = product_nest(graph, op), 0.0
    if element_of(op.operands[0]) == "i8":  # Then it is padded with its zero point.
        own = quantized_in(factors_of(graph, op, nest.views, lambda _: False)[0])
        if not own or not own.zero:
            return
        padding = nan if own.zero.number is None else (own.zero.number + 128) % 256 - 128
    sliding = sliding_of(graph, op, nest, partial(holds, graph, padding))
    views = [sliding.image, sliding.filters, *nest.views[2:]]
    *factors, combiner = factors_of(graph, op, views, through_dequantizing(graph))
    image, filters = map(quantized_in, factors)
    if not image or not filters or sliding.window.spread != (1, 1):
        return
    uniform = ((image, range(4)), (filters, range(3)))
    if any(_varies(each, axes) for side, axes in uniform for each in (side.scale, side.zero)):
        return
    _, rows, n = sliding.frame.shape
    is_constant = graph.is_constant(filters.values.base)
    product = Conv.of(
        sliding.window,
        highest(n),
        sliding.images,
        **type_fields("i8"),
        constant_weights=is_constant,
    )

    def over_frame(layout: Layout) -> Layout:
        columns = layout.axes[-1] if layout.axes and layout.varies_along(-1) else [(n, 0)]
        return Layout.of([[], [(rows, 0)], columns], layout.offset)

    match = _integer(
        graph,
        op,
        product,
        [(image, over_frame), (filters, over_frame)],
        (sliding.frame, combiner),
        taken,
    )
    yield replace(match, in_place=frozenset([0] if sliding.window.channels <= FEW_CHANNELS else []))


def _integer(
    graph: Graph,
    op: Any,
    product: Product,
    sides: Sequence[tuple[Quantized, Relayout]],
    summing: tuple[Layout, str],
    taken: Container[Any],
) -> Match:
    (frame, combiner), element = summing, element_of(op.result)
    operands, known = list[View](), list[int | None]()
    for (side, relayout), own_axes in zip(sides, ([], [COLUMNS]), strict=True):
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

    def sums(nodes: Expressions) -> tuple[Node, Node]:
        total = main = nodes.node("sums", (), "i32")
        for name, wide in conversion("i32", element):
            total = nodes.node(name, [total], wide)
        scales = [nodes.moved(side.scale, relayout) for side, relayout in sides if side.scale]
        if any(scale.element != element for scale in scales) or element in ("f16", "bf16"):
            raise UnreadableError("its scales are narrower than its sums")
        scales = [nodes.node("arith.mulf", scales, element)] if scales[1:] else scales
        return main, nodes.node("arith.mulf", [total, *scales], element) if scales else total

    fusion = fuse(graph, op, frame, from_initial_value(graph, op, frame, combiner, sums), taken)
    result = element_of(fusion.result)
    result = sides[0][0].element if result == "i8" else "f32" if is_float(result) else "i32"
    steps = nearest_steps(fusion.epilogue, "i32" if result == "i32" else "f32")
    operation = QuantizedProduct.of(
        product,
        *(side.element for side, _ in sides),
        result,
        has_rhs_zero=known[1] != middle_of(sides[1][0].element),
        tail=tuple(s for s in steps if s != "scale" and (s != "relu" or result[-2:] != "i8")),
        known_zeros=tuple(known),
    )
    return replace(fusion.match(operation, *operands), is_as_written=False)


def _in_blocks(
    graph: Graph,
    loops: Contraction,
    sizes: Mapping[str, Size],
    factors: tuple[Quantized | None, View, Quantized],
    fusion: Fusion,
) -> Match:
    (lhs, reals, rhs), k = factors, highest(sizes["k"])
    scales, weights = _scales(rhs), values_of(graph, rhs.values)
    if not scales or weights is None:
        raise UnreadableError("its weights have no scales that can be read")
    weights = weights.view(NUMPY_TYPES[byte_type(rhs.element)])
    nibbles = range_of(rhs.element.replace("8", "4"))
    is_narrow = (
        BITS[rhs.element] == 4 or nibbles[0] <= weights.min() <= weights.max() <= nibbles[-1]
    )
    zero, zero_type = rhs.zero_as(graph, [byte_type(rhs.element), "f32"])
    by_block = [loops.along(view, "nk") for view in (scales, zero) if isinstance(view, View)]
    block = gcd(k, BLOCKS[-2], *map(_block_of, by_block))
    own = lhs and not lhs.zero and lhs.element == "i8" and _scales(lhs)
    left = [loops.along(reals, "mk")]
    if lhs and own and _block_of(loops.along(own, "mk")) % block == 0:
        left = [loops.along(lhs.values, "mk"), _each_block(loops.along(own, "mk"), block)]
    operands = [
        *left,
        loops.along(rhs.values, "nk"),
        *(_each_block(view, block) for view in by_block),
    ]
    if not all(map(graph.is_whole, operands)):
        raise UnreadableError("it reads only a part of an operand")
    operation = BlockMatmul.sized(
        BlockMatmul.kinds[0],
        **{name: sizes[name] for name in "mnk"},
        lhs_type="i8" if left[1:] else "f32",
        weight_type=rhs.element.replace("8", "4") if is_narrow else rhs.element,
        block=block,
        zero_type=zero_type if isinstance(zero, View) else "",
        known_zero=None if isinstance(zero, View) else zero,
        tail=nearest_steps(fusion.epilogue, "f32"),
    )
    return replace(fusion.match(operation, *operands), is_as_written=False)


def _scales(side: Quantized) -> View | None:
    is_loaded = side.scale and side.scale.op == LOAD and side.scale.element == "f32"
    return side.scale.loaded if side.scale and is_loaded else None


def _block_of(view: View) -> int:
    """For how many steps along its last axis it stays the same."""
    size, stride = view.layout.axes[-1][-1] if view.layout.axes[-1] else (1, 0)
    return highest(size) if stride == 0 else 1


def _each_block(view: View, block: int) -> View:
    rows, along_k = view.layout.axes
    kept = [*along_k[:-1], (_block_of(view) // block, 0)] if block > 1 else along_k
    return View(view.base, Layout.of([rows, kept], view.layout.offset))
