"""The matcher of pooling, in any layout."""

from collections.abc import Container, Iterator
from dataclasses import replace
from math import prod

from ....core.elements import BITS
from ....core.sizes import count_of, highest, largest, variables_of
from ....emitters.epilogue import IDENTITIES
from ....operations.pool import Pool
from ....operations.window import Sliding, Window
from ...graph.expressions import SOFTMAX, Expressions, Node, reduction_of
from ...graph.graph import Graph, LoopNest, View
from ...graph.ir import Op, body_arguments, body_of, element_of, users_of
from ..dequantizing import Quantized, quantized_in, through_dequantizing
from ..match import Match, Reading
from ..products import is_contraction
from ..regions import Prologue, fuse, is_reduction
from ..windows import window_operands

_IS_MAXIMUM = {"arith.maximumf": True, "arith.addf": False}
_LONGEST_PLAIN_SUM = 4096


def pool_matches(graph: Graph, op: Op, taken: Container[Op]) -> Iterator[Match]:
    """Match a window's maximum or sum, or the sum over each whole image."""
    nest = graph.nest(op)
    if nest is None or len(op.results) != 1 or element_of(op.operands[0]) != "f32":
        return
    term, combiner = reduction_of(op, body_of(op)[-1].operands[0], len(op.operands) - 1)
    if combiner not in _IS_MAXIMUM or term != body_arguments(op)[0]:
        return
    if len(op.operands) == 3 and not is_contraction(nest):
        found = window_operands(graph, op, nest, IDENTITIES[combiner])
        sliding = replace(found.sliding, window=replace(found.sliding.window, groups=1))
        image, frame = found.image, found.frame
    elif len(op.operands) == 2 and (axes := _image_axes(nest, combiner)):
        layout = nest.views[0].layout.grouped(axes)
        if variables_of(layout.shape[1:]):
            return
        (images, *_), (_, height, width, channels) = layout.shape, largest(layout.shape)
        whole = Window(highest(images), (height, width), channels, (height, width))
        sliding = Sliding(whole, images, whole.size)
        image = View(op.operands[0], layout)
        frame = nest.views[-1].layout.grouped([[], axes[0], axes[3]])
    else:
        return
    window = sliding.window
    if not window.is_spread and graph.is_whole(image):
        element, start, takes_maximum = "f32", None, _IS_MAXIMUM[combiner]
        stored = quantized_in(Expressions(graph, through_dequantizing(graph)).of(image))
        if stored and graph.is_whole(stored.values) and (takes_maximum or not window.is_padded):
            terms = 1 if takes_maximum else prod(window.kernel)
            if start := _after_pooling(stored, terms):
                element, image = stored.element, stored.values
        fusion = fuse(graph, op, frame, combiner, taken, start)
        yield fusion.match(Pool.of(sliding, element, takes_maximum=takes_maximum), image)


def _image_axes(nest: LoopNest, combiner: str) -> list[list[int]] | None:
    """Return the loops that are a reduction's images, rows, columns and channels. Any long sum is
    read as a pool, since IREE would add its terms in order and lose precision."""
    reduced = nest.reduced
    kept = [loop for loop in range(len(nest.sizes)) if loop not in reduced]
    if len(nest.sizes) == 4 and reduced in ([1, 2], [2, 3]):
        return [[0], reduced[:1], reduced[1:], kept[1:]]
    terms = highest(count_of(nest.sizes[loop] for loop in reduced))
    if combiner != "arith.addf" or terms <= _LONGEST_PLAIN_SUM:
        return None
    outer = [loop for loop in kept if loop < reduced[0]]
    return [outer, reduced, [], kept[len(outer) :]]


def _after_pooling(stored: Quantized, terms: int) -> Prologue | None:
    """Put off dequantising until the integers have been pooled, if the scale is positive."""
    zero = stored.zero.number if stored.zero else 0
    scale = stored.scale.number if stored.scale else 1
    if zero is None or not scale or scale < 0 or BITS[stored.element] != 8 or terms * 255 >= 2**24:
        return None

    def start(nodes: Expressions) -> tuple[Node, Node]:
        main = nodes.accumulator("f32")
        centred = nodes.node("arith.subf", [main, nodes.constant(zero * terms, "f32")], "f32")
        return main, nodes.node("arith.mulf", [centred, nodes.constant(scale, "f32")], "f32")

    return start


def _may_pool(graph: Graph, op: Op) -> bool:
    if op.name == "linalg.generic" and len(op.operands) == 3:
        return not users_of(body_arguments(op)[1]) and bool(graph.nest(op))
    return op.name.startswith("linalg.pooling") or (op.name != SOFTMAX and is_reduction(graph, op))


READINGS = [Reading("pool", 1, _may_pool, pool_matches)]
