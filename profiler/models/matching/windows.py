"""What the matchers of convolutions and pooling share: reading a window and its padding."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

from ...core.sizes import Size, count_of, highest, largest, variables_of
from ...emitters.layouts import Layout
from ...operations.window import Sliding
from ..graph.expressions import UnreadableError
from ..graph.graph import Graph, LoopNest, View
from ..graph.ir import Op, body_of, producer
from .factors import is_sum_of_products
from .images import without_border

# An image with so few channels is read where it lies, and not transposed first.
_FEW_CHANNELS = 4
# A transposed convolution's groups have to fill vectors of at least so many filters.
_NARROWEST_VECTOR = 4
# A loop's role follows from whether it indexes the result, and whether it indexes the filter.
_ROLES = {
    (True, False): "image",
    (True, True): "group",
    (False, True): "channel",
    (False, False): "",
}
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class WindowOperands:
    """A linalg op's window slides over its first operand, the image."""

    sliding: Sliding
    image: View
    """The image is [image, *pixel, channel], before any padding that the window has."""
    filters: View
    """The filters are [*tap, channel, filter]."""
    frame: Layout

    @property
    def in_place(self) -> frozenset[int]:
        """The operands that a recipe may read where they lie."""
        return frozenset([0] if self.sliding.window.channels <= _FEW_CHANNELS else [])


def window_operands(
    graph: Graph, op: Op, nest: LoopNest, padding: float, *, takes_borders: bool = False
) -> WindowOperands:
    """Read an op's window. Only padding with the given number is made a part of it, or if it
    `takes_borders`, padding with the image's own pixels."""
    kept, in_filter = ({loop for terms, _ in nest.maps[i] for loop, _ in terms} for i in (-1, 1))
    dims: dict[str, list[int]] = defaultdict(list)
    loops: dict[str, list[int]] = defaultdict(list)
    steps: dict[str, list[int]] = defaultdict(list)
    for dim, (terms, constant) in enumerate(nest.maps[0]):
        ordered = sorted(terms, key=lambda term: term[0] not in kept)
        roles = [_ROLES[loop in kept, loop in in_filter] for loop, _ in ordered]
        if roles == ["image", "channel"] and not constant:
            names = ["pixel", "tap"]
        elif len(terms) == 1 and terms[0][1] == 1 and not constant and roles[0]:
            names = roles
        else:
            raise UnreadableError("its indices are not those of a window")
        dims[names[0]].append(dim)
        for name, (loop, step) in zip(names, ordered, strict=True):
            loops[name].append(loop)
            steps[name].append(step)
    if (rank := max(len(dims["pixel"]), 2)) > 3:
        raise UnreadableError("there is no recipe for a window of more than three dimensions")
    if not is_sum_of_products(graph, op):  # Pooling's channels are told from its images by place.
        for each in (dims, loops):
            each["image"], each["group"] = each["image"][:1], each["image"][1:]
    own = [loop for loop in nest.loops_of(-1) if loop not in chain(*loops.values())]

    def by_axis(values: Sequence[_Item], missing: _Item) -> list[_Item]:
        return [*values, missing][:rank]

    def count(*names: str) -> Size:
        return count_of(nest.sizes[loop] for name in names for loop in loops[name])

    spatial = by_axis([[dim] for dim in dims["pixel"]], [])
    groups = [dims["image"], *spatial, dims["group"] + dims["channel"]]
    padded = View(op.operands[0], graph.dense_view(op.operands[0]).layout.grouped(groups))
    image, before, after, spread = _unpadded(graph, padded, padding)
    filters_of_group = highest(count_of(nest.sizes[loop] for loop in own))
    is_depthwise = filters_of_group == count("channel") == 1 and is_sum_of_products(graph, op)
    fits_vectors = is_depthwise or filters_of_group % _NARROWEST_VECTOR == 0
    skips_zeros = fits_vectors and {*steps["tap"], *steps["pixel"]} == {1}
    if max(spread) > 1 and count("group") != 1 and not skips_zeros:
        image, before, after, spread = padded, [0] * rank, [0] * rank, [1] * rank
    elif max(spread) == 1 and skips_zeros and (cells := _from_cells(graph, image, padding)):
        image, spread = cells
        after = [margin + stride - 1 for margin, stride in zip(after, spread, strict=True)]
    border = ""
    bordered = (
        takes_borders
        and image is padded
        and not dims["group"]
        and without_border(graph, image.base)
    )
    if bordered and not any(
        bordered.before[dim] or bordered.after[dim] for dim in dims["image"] + dims["channel"]
    ):
        image = View(bordered.image, graph.dense_view(bordered.image).layout.grouped(groups))
        sides, border = (bordered.before, bordered.after), bordered.border
        before, after = (by_axis([side[dim] for dim in dims["pixel"]], 0) for side in sides)
    kernel, output = (by_axis([nest.sizes[i] for i in loops[name]], 1) for name in ("tap", "pixel"))
    if variables_of([*image.layout.shape[-1:], *kernel, *(nest.sizes[loop] for loop in own)]):
        raise UnreadableError("its channels or its filters are dynamic")
    sliding = Sliding.over(
        count("image"),
        image.layout.shape[1:-1],
        before=before,
        after=after,
        channels=count("group", "channel"),
        kernel=largest(kernel),
        stride=tuple(by_axis(steps["pixel"], 1)),
        dilation=tuple(by_axis(steps["tap"], 1)),
        groups=count("group"),
        spread=tuple(spread),
        border=border,
    )
    if list(sliding.output) != output:
        raise UnreadableError("it covers only a part of its image")
    taps = by_axis([[loop] for loop in loops["tap"]], [])
    filters = nest.views[1].layout.grouped([*taps, loops["channel"], loops["group"] + own])
    frame = nest.views[-1].layout.grouped(
        [[], loops["image"] + loops["pixel"], loops["group"] + own]
    )
    return WindowOperands(sliding, image, View(op.operands[1], filters), frame)


def _unpadded(
    graph: Graph, padded: View, padding: float
) -> tuple[View, list[int], list[int], list[int]]:
    """Return the image, its margins before and after, and its input dilation."""
    for view in graph.origins(padded):
        op, shape = producer(view.base), graph.shape(view.base) or ()
        if (
            op
            and op.name == "tensor.pad"
            and graph.is_filled_with(body_of(op)[-1].operands[0], padding)
        ):
            lists = graph.sizes.mixed(op, "static_low")
            lists = lists and [lists[0], [1] * len(shape)]
        elif (
            op
            and op.name == "tensor.insert_slice"
            and graph.is_filled_with(op.operands[1], padding)
        ):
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
        others = [dim for dim in range(len(shape)) if [dim] not in dims[1:-1]]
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
            [highest(each[own[0]]) if own else missing for own in dims[1:-1]]
            for each, missing in ((starts, 0), (ends, 0), (steps, 1))
        )
        if graph.is_whole(view) and min(*before, *after) >= 0:
            return View(op.operands[0], Layout.dense(inner).grouped(dims)), before, after, spread
    rank = len(padded.layout.axes) - 2
    return padded, [0] * rank, [0] * rank, [1] * rank


def _from_cells(graph: Graph, image: View, padding: float) -> tuple[View, list[int]] | None:
    """See through `spread_image`, and return the image that it was given and its strides."""
    rank = len(image.layout.axes) - 2
    for view in graph.origins(image):
        op, shape = producer(view.base), graph.shape(view.base) or ()
        if not op or op.name != "tensor.pad" or len(shape) < 4 or len(shape) % 2:
            continue
        inner = graph.shape(op.operands[0]) or ()
        pixels = [[dim, dim + 1] for dim in range(2, len(shape), 2)]
        dims = [[0], *[*pixels, []][:rank], [1]]
        lows, strides = graph.sizes.mixed(op, "static_low"), [*shape[3::2], 1][:rank]
        has_cells = set(inner[3::2]) == {1} and inner[:2] + inner[2::2] == shape[:2] + shape[2::2]
        if (
            has_cells
            and len(pixels) <= rank
            and lows
            and not any(lows[0])
            and not variables_of(strides)
            and view.layout == Layout.dense(shape).grouped(dims)
            and graph.is_filled_with(body_of(op)[-1].operands[0], padding)
        ):
            return View(op.operands[0], Layout.dense(inner).grouped(dims)), list(largest(strides))
    return None
