"""Where the channels of a model's images lie, and how the images were padded or joined."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...core.sizes import Size, lowest
from ...operations.window import BORDERS, repeated_pixels
from ..graph.affine import linear_maps
from ..graph.graph import Graph, View
from ..graph.ir import Value, integer_attribute, producer, values_read
from .interpolations import is_lookup, repeated_along

_FURTHEST_SEARCHED = 200
_MOST_PARTS = 8


def follows_window(graph: Graph, image: Value) -> bool:
    """Tell whether an image [image, channel, ...] comes from a convolution or a pool, and so will
    have its channels last."""
    waiting, seen = [image], {image}
    while waiting and len(seen) < _FURTHEST_SEARCHED:
        op = producer(value := waiting.pop())
        if op is None or graph.is_constant(value):
            continue
        if any(len(terms) > 1 for terms, _ in (linear_maps(op) or [()])[0]):
            return "nhwc" not in op.name
        if (copied := graph.copied_view(value)) and op.name.startswith("linalg."):
            # Only a pixel shuffle's transpose has so many axes, and it keeps the channels last.
            read = [copied.base] if len(graph.shape(value) or ()) > 5 else []
        elif graph.is_elementwise(op) or op.name.startswith(("tensor.", "flow.tensor.")):
            read = list(values_read(op) if is_lookup(graph, op) else op.operands)
        else:
            continue
        found = {each for each in read if len(graph.shape(each) or ()) >= 3} - seen
        waiting += found
        seen |= found
    return False


@dataclass(frozen=True)
class Bordered:
    """An image, and how many of its own pixels are repeated before and after each of its axes."""

    image: Value
    border: str
    before: Sequence[int]
    after: Sequence[int]


def without_border(graph: Graph, padded: Value) -> Bordered | None:
    rank = len(graph.shape(padded) or ())
    borders, before, after, image = list(BORDERS), [0] * rank, [0] * rank, padded
    while (op := producer(image)) and op.name == "tensor.concat":
        axis, parts = integer_attribute(op, "dim"), list(op.operands)
        found = [
            (source, ends)
            for place, source in enumerate(parts[:2])
            if (ends := _margins(graph, source, axis, parts[:place], parts[place + 1 :]))
        ]
        if not found or before[axis] or after[axis]:
            break
        source, ends = found[0]
        size, counts = (graph.shape(source) or ())[axis], list(map(len, ends))
        fitting = [each for each in borders if repeated_pixels(each, size, *counts) == ends]
        if not fitting or max(counts) >= lowest(size):
            break
        borders, image, (before[axis], after[axis]) = fitting, source, counts
    return Bordered(image, borders[0], before, after) if image != padded else None


def _margins(
    graph: Graph, source: Value, axis: int, *sides: Sequence[Value]
) -> list[list[Size]] | None:
    ends: list[list[Size]] = []
    for side in sides:
        places = repeated_along(graph, side[0], source, axis) if len(side) == 1 else None
        if side and places is None:
            return None
        ends.append(places or [])
    return ends


def parts_of(graph: Graph, image: View) -> list[View]:
    """Split an image [image, *pixel, channel] where it was concatenated along its channels."""
    op, layout = producer(image.base), image.layout
    if op is None or op.name != "tensor.concat" or len(op.operands) > _MOST_PARTS:
        return [image]
    axes, along = graph.dense_view(image.base).layout.axes, integer_attribute(op, "dim")
    if layout.offset != 0 or not layout.axes[-1] or layout.axes[-1] != axes[along]:
        return [image]
    if any(own and own not in axes for own in layout.axes) or not graph.is_whole(image):
        return [image]
    order = [[axes.index(own)] if own else [] for own in layout.axes]
    parts = [View(each, graph.dense_view(each).layout.grouped(order)) for each in op.operands]
    is_alike = all(p.layout.shape[:-1] == layout.shape[:-1] and p.layout.shape[-1] for p in parts)
    return parts if is_alike else [image]
