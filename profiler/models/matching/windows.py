"""Reading convolutions and pooling, in any layout, as ours with their channels last."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from math import prod
from typing import Any

from ...core.elements import BITS
from ...core.sizes import Size, count_of, highest, largest, variables_of
from ...emitters.epilogue import CONSTANT, IDENTITIES
from ...emitters.layouts import Layout
from ...operations.conv import Conv
from ...operations.epilogues import nearest_steps
from ...operations.pool import Pool
from ...operations.product import NARROW_WEIGHTS
from ...operations.window import Window
from ..graph.expressions import Expressions, Node, UnreadableError, reduction_of
from ..graph.graph import Graph, LoopNest, View
from ..graph.ir import body_arguments, body_of, element_of, name_of_producer, producer
from ..graph.scalars import scalar_of
from .dequantizing import Quantized, quantized_in, through_dequantizing
from .factors import factors_of, is_sum_of_products, only_widens, plain_factor, type_fields_of
from .match import COLUMNS, Match
from .products import is_contraction, product_nest
from .regions import Start, from_initial_value, fuse

# An image with so few channels is read where it lies, and not transposed first.
FEW_CHANNELS = 4
_POOLING = {"arith.maximumf": True, "arith.addf": False}


@dataclass(frozen=True)
class Sliding:
    """What a linalg op's loops do to its image, its first operand."""

    window: Window
    images: Size
    image: View
    """As [image, row, column, channel], before any padding that `window` has."""
    filters: View
    """As [row, column, channel, filter]."""
    frame: Layout


def sliding_of(graph: Graph, op: Any, nest: LoopNest, is_padding: Callable[[Any], bool]) -> Sliding:
    """`is_padding` says whether a scalar or a tensor holds what margins have to."""
    kept, in_filter = ({loop for terms, _ in nest.maps[i] for loop, _ in terms} for i in (-1, 1))
    dims: dict[str, list[int]] = defaultdict(list)
    loops: dict[str, list[int]] = defaultdict(list)
    steps: dict[str, list[int]] = defaultdict(list)
    for dim, (terms, constant) in enumerate(nest.maps[0]):
        ordered = sorted(terms, key=lambda term: term[0] not in kept)
        roles = [(loop in kept, loop in in_filter) for loop, _ in ordered]
        if roles == [(True, False), (False, True)] and not constant:
            names = ["pixel", "tap"]
        elif len(terms) == 1 and terms[0][1] == 1 and not constant and any(roles[0]):
            names = [{(True, False): "image", (True, True): "group"}.get(roles[0], "channel")]
        else:
            raise UnreadableError("its indices are not those of a window")
        dims[names[0]].append(dim)
        for name, (loop, step) in zip(names, ordered, strict=True):
            loops[name].append(loop)
            steps[name].append(step)
    if len(dims["pixel"]) > 2:
        raise UnreadableError("there is no recipe for a window of three dimensions")
    if not is_sum_of_products(graph, op):  # Pooling's channels are told from its images by place.
        for each in (dims, loops):
            each["image"], each["group"] = each["image"][:1], each["image"][1:]
    own = [loop for loop in nest.loops_of(-1) if loop not in chain(*loops.values())]

    def pair(values: Sequence[Any], missing: Any) -> list[Any]:
        return [*values, missing][:2]

    def count(*names: str) -> Size:
        return count_of(nest.sizes[loop] for name in names for loop in loops[name])

    spatial = pair([[dim] for dim in dims["pixel"]], [])
    groups = [dims["image"], *spatial, dims["group"] + dims["channel"]]
    padded = View(op.operands[0], graph.dense_view(op.operands[0]).layout.grouped(groups))
    image, before, after, spread = _unpadded(graph, padded, is_padding)
    kernel, output = (pair([nest.sizes[i] for i in loops[name]], 1) for name in ("tap", "pixel"))
    if variables_of([*image.layout.shape[1:], *kernel, *output]):
        raise UnreadableError("the size of its image is dynamic")
    window = Window.between(
        before,
        after,
        images=highest(count("image")),
        size=image.layout.shape[1:3],
        channels=count("group", "channel"),
        kernel=tuple(kernel),
        stride=tuple(pair(steps["pixel"], 1)),
        dilation=tuple(pair(steps["tap"], 1)),
        groups=count("group"),
        spread=tuple(spread),
    )
    if list(window.output) != output:
        raise UnreadableError("it covers only a part of its image")
    taps = pair([[loop] for loop in loops["tap"]], [])
    filters = nest.views[1].layout.grouped([*taps, loops["channel"], loops["group"] + own])
    frame = nest.views[-1].layout.grouped(
        [[], loops["image"] + loops["pixel"], loops["group"] + own]
    )
    return Sliding(window, count("image"), image, View(op.operands[1], filters), frame)


def _unpadded(
    graph: Graph, padded: View, is_padding: Callable[[Any], bool]
) -> tuple[View, list[int], list[int], list[int]]:
    """The image, its margins before and after, and how far apart its pixels are set."""
    for view in graph.origins(padded):
        op, shape = producer(view.base), graph.shape(view.base) or ()
        name = name_of_producer(view.base)
        if name == "tensor.pad" and is_padding(body_of(op)[-1].operands[0]):
            lists = graph.sizes.mixed(op, "static_low")
            lists = lists and [lists[0], [1] * len(shape)]
        elif name == "tensor.insert_slice" and is_padding(op.operands[1]):
            lists = graph.sizes.mixed(
                op, "static_offsets", "static_sizes", "static_strides", first=2
            )
            lists = lists and lists[::2]
        else:
            continue
        inner, axes = graph.shape(op.operands[0]) or (), Layout.dense(shape).axes
        if (
            not lists
            or len(inner) != len(shape)
            or not all(not a or a in axes for a in view.layout.axes)
        ):
            continue
        dims = [[axes.index(axis)] if axis else [] for axis in view.layout.axes]
        others = [dim for dim in range(len(shape)) if [dim] not in dims[1:3]]
        starts, steps = lists
        ends = [
            w - at - (n - 1) * s - 1
            for w, at, n, s in zip(shape, starts, inner, steps, strict=True)
        ]
        if any(inner[dim] != shape[dim] for dim in others) or variables_of(
            [*starts, *ends, *steps]
        ):
            continue
        before, after, spread = (
            [highest(each[own[0]]) if own else missing for own in dims[1:3]]
            for each, missing in ((starts, 0), (ends, 0), (steps, 1))
        )
        if graph.is_whole(view) and min(*before, *after) >= 0:
            return View(op.operands[0], Layout.dense(inner).grouped(dims)), before, after, spread
    return padded, [0, 0], [0, 0], [1, 1]


def holds(graph: Graph, number: float, value: Any) -> bool:
    literal = graph.literal(graph.dense_view(value)) if graph.shape(value) is not None else None
    return literal is not None and float(scalar_of(literal, element_of(value))) == number


def conv_matches(graph: Graph, op: Any, taken: Container[Any]) -> Iterator[Match]:
    nest = product_nest(graph, op)
    *factors, combiner = factors_of(graph, op, nest.views, lambda _: False)
    for factor in factors:
        plain_factor(factor)
    sliding = sliding_of(graph, op, nest, partial(holds, graph, 0))
    start = from_initial_value(graph, op, sliding.frame, combiner)
    fusion, filters = fuse(graph, op, sliding.frame, start, taken), sliding.filters
    narrow = (
        plain_factor(Expressions(graph, partial(only_widens, graph)).of(filters))
        if not graph.literal(filters)
        else None
    )
    is_narrow = (
        narrow and element_of(sliding.image.base) == "f32" and narrow.element in NARROW_WEIGHTS
    )
    for view in dict.fromkeys([narrow.loaded if narrow and is_narrow else filters, filters]):
        operation = Conv.of(
            sliding.window,
            highest(sliding.frame.shape[COLUMNS]),
            sliding.images,
            **type_fields_of(*map(element_of, (sliding.image.base, view.base, op.result))),
            constant_weights=graph.is_constant(view.base),
            tail=nearest_steps(fusion.epilogue, element_of(op.result)),
        )
        in_place = [0] if sliding.window.channels <= FEW_CHANNELS else []
        yield replace(fusion.match(operation, sliding.image, view), in_place=frozenset(in_place))


def pool_matches(graph: Graph, op: Any, taken: Container[Any]) -> Iterator[Match]:
    """A window's maximum or sum, or the sum over each whole image."""
    nest = graph.nest(op)
    if nest is None or len(op.results) != 1 or element_of(op.operands[0]) != "f32":
        return
    term, combiner = reduction_of(op, body_of(op)[-1].operands[0], len(op.operands) - 1)
    if combiner not in _POOLING or term != body_arguments(op)[0]:
        return
    if len(op.operands) == 3 and not is_contraction(nest):
        sliding = sliding_of(graph, op, nest, partial(holds, graph, IDENTITIES[combiner]))
        window, images, image, frame = (
            replace(sliding.window, groups=1),
            sliding.images,
            sliding.image,
            sliding.frame,
        )
    else:
        kept = [loop for loop in range(len(nest.sizes)) if loop not in nest.reduced]
        is_over_image = len(nest.sizes) == 4 and nest.reduced in ([1, 2], [2, 3])
        if not is_over_image or len(op.operands) != 2 or variables_of(nest.sizes[1:]):
            return
        layout = nest.views[0].layout.grouped([loop] for loop in (0, *nest.reduced, kept[1]))
        (images, *_), (_, height, width, channels) = layout.shape, largest(layout.shape)
        window = Window(highest(images), (height, width), channels, (height, width))
        image, frame = (
            View(op.operands[0], layout),
            nest.views[-1].layout.grouped([[], [0], kept[1:]]),
        )
    if window.spread == (1, 1) and graph.is_whole(image):
        element, sums, takes_maximum = "f32", None, _POOLING[combiner]
        stored = quantized_in(Expressions(graph, through_dequantizing(graph)).of(image))
        if stored and graph.is_whole(stored.values) and (takes_maximum or not window.is_padded):
            terms = 1 if takes_maximum else prod(window.kernel)
            if sums := _after_pooling(stored, terms):
                element, image = stored.element, stored.values
        fusion = fuse(graph, op, frame, from_initial_value(graph, op, frame, combiner, sums), taken)
        yield fusion.match(Pool.of(window, images, element, takes_maximum=takes_maximum), image)


def _after_pooling(stored: Quantized, terms: int) -> Start | None:
    """Dequantising by positive numbers can wait until the integers have been pooled."""
    zero, scale = (
        stored.zero.number if stored.zero else 0,
        stored.scale.number if stored.scale else 1,
    )
    if zero is None or not scale or scale < 0 or BITS[stored.element] != 8 or terms * 255 >= 2**24:
        return None

    def start(nodes: Expressions) -> tuple[Node, Node]:
        total = main = nodes.node("sums", (), "f32")
        for name, number in (("arith.subf", zero * terms), ("arith.mulf", scale)):
            total = nodes.node(
                name, [total, nodes.node(CONSTANT, (), "f32", f"{number:.9e}")], "f32"
            )
        return main, total

    return start
