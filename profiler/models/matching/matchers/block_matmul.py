"""The matcher of products whose weights are quantised in blocks, each with its own scale."""

from collections.abc import Container, Iterator
from dataclasses import replace
from math import gcd

import numpy as np

from ....core.arrays import NUMPY_TYPES, Array
from ....core.elements import BITS, range_of
from ....core.sizes import highest
from ....emitters.layouts import Layout
from ....operations.block_matmul import BLOCKS, BlockMatmul, byte_type
from ....operations.epilogues import nearest_steps
from ...graph.expressions import LOAD, UnreadableError
from ...graph.graph import Graph, View
from ...graph.ir import Op, element_of
from ..dequantizing import Quantized
from ..factors import values_of
from ..match import Match, Reading
from ..products import is_matmul
from ..quantized_products import quantized_product
from ..regions import fuse


def block_matmul_matches(graph: Graph, op: Op, taken: Container[Op]) -> Iterator[Match]:
    found = quantized_product(graph, op)
    if not found or not found.floats or found.loops.b or element_of(op.result) != "f32":
        return
    lhs, rhs, loops, sizes = found.lhs, found.rhs, found.loops, found.sizes
    if not graph.is_constant(rhs.values.base):
        return
    fusion = fuse(graph, op, found.frame, found.combiner, taken)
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
    block = gcd(highest(sizes["k"]), BLOCKS[-2], *map(_block_of, by_block))
    own = lhs and not lhs.zero and lhs.element == "i8" and _scales(lhs)
    left = [loops.along(found.floats, "mk")]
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
        scale_type=_narrowest_type(values_of(graph, scales)),
    )
    yield replace(fusion.match(operation, *operands), is_as_written=False)


def _narrowest_type(scales: Array | None) -> str:
    """The scales of weights that were trained in 16 bits are often exact in as few."""
    for element in ("bf16", "f16"):
        with np.errstate(over="ignore"):
            if scales is not None and np.array_equal(scales.astype(NUMPY_TYPES[element]), scales):
                return element
    return "f32"


def _scales(side: Quantized) -> View | None:
    is_loaded = side.scale and side.scale.op == LOAD and side.scale.element == "f32"
    return side.scale.loaded if side.scale and is_loaded else None


def _block_of(view: View) -> int:
    """Return for how many steps along its last axis the view stays the same."""
    size, stride = view.layout.axes[-1][-1] if view.layout.axes[-1] else (1, 0)
    return highest(size) if stride == 0 else 1


def _each_block(view: View, block: int) -> View:
    rows, along_k = view.layout.axes
    kept = [*along_k[:-1], (_block_of(view) // block, 0)] if block > 1 else along_k
    return View(view.base, Layout.of([rows, kept], view.layout.offset))


READINGS = [Reading("block_matmul", 0.5, is_matmul, block_matmul_matches)]
