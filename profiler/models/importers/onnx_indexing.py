"""ONNX's ops that read or write at computed places, which IREE gets wrong or does not know."""

from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from math import prod

import numpy as np
from onnx import TensorProto

from .onnx_writer import NodeWriter


def _grid_sample(w: NodeWriter, x: str, grid: str) -> str | None:
    """IREE is wrong past the image's edges, and between two nearest pixels."""
    shape, grid_shape = (w.shape(name, slice(1, None)) for name in (x, grid))
    is_plain = w.attribute("padding_mode") != b"reflection" and b"cubic" not in w.attribute(
        "mode", b""
    )
    if not (
        shape and grid_shape and is_plain and w.element(x) == w.element(grid) == TensorProto.FLOAT
    ):
        return None
    (channels, *image), (*result, count) = shape, grid_shape
    points, pixels = w.reshape(grid, 0, 1, -1, count), w.reshape(x, 0, channels, -1)
    taps = [
        _taps(w, w("Gather", points, w.constant(count - 1 - axis, np.int64), axis=3), size)
        for axis, size in enumerate(image)
    ]
    terms = []
    for corner in product(*taps):
        offsets = (
            w("Mul", place, w.integers(prod(image[axis + 1 :])))
            for axis, (place, _) in enumerate(corner)
        )
        places = w("Expand", reduce(partial(w, "Add"), offsets), w.integers(1, channels, 1))
        values = w("GatherElements", pixels, places, axis=2)
        terms.append(reduce(partial(w, "Mul"), (weight for _, weight in corner), values))
    return w.reshape(reduce(partial(w, "Add"), terms), 0, channels, *result)


def _taps(w: NodeWriter, coordinate: str, size: int) -> list[tuple[str, str]]:
    """The pixels that a coordinate from -1 to 1 reads along one axis, and their weights."""
    zero, one, last = map(w.number, (0, 1, size - 1))
    stretched = w("Add", coordinate, one)
    if w.attribute("align_corners", 0):
        place = w("Mul", stretched, w.number((size - 1) / 2))
    else:
        place = w("Sub", w("Mul", stretched, w.number(size / 2)), w.number(0.5))
    if w.attribute("padding_mode") == b"border":
        place = w("Clip", place, zero, last)
    if w.attribute("mode") == b"nearest":
        near = [(w("Round", place), one)]
    else:
        below = w("Floor", place)
        past = w("Sub", place, below)
        near = [(below, w("Sub", one, past)), (w("Add", below, one), past)]
    taps = []
    for pixel, weight in near:
        inside = w("Clip", pixel, zero, last)
        kept = w("Where", w("Equal", inside, pixel), weight, zero)
        taps.append((w.cast(inside, TensorProto.INT64), kept))
    return taps


def _tensor_scatter(w: NodeWriter, cache: str, update: str, starts: str = "") -> str | None:
    """Each place of the cache takes the update's row that falls on it, if one does."""
    if not (rank := w.rank(cache)):
        return None
    axis = w.attribute("axis", -2) % rank
    length, count = (w("Shape", name, start=axis, end=axis + 1) for name in (cache, update))
    zero, one = (w.constant(value, np.int64) for value in (0, 1))
    places = w("Range", zero, w("Squeeze", length), one)
    rows = w.reshape(places, *(-1 if each == axis else 1 for each in range(rank)))
    rows = w("Sub", rows, w.reshape(starts, -1, *[1] * (rank - 1))) if starts else rows
    rows = w("Mod", rows, length) if w.attribute("mode") == b"circular" else rows
    nearest = w("Max", w("Min", rows, w("Sub", count, one)), zero)
    spread = w("GatherElements", update, w("Expand", nearest, w("Shape", cache)), axis=axis)
    return w("Where", w("Equal", nearest, rows), spread, cache)


INDEXING_OPS: dict[str, Callable[..., str | list[str] | None]] = {
    "GridSample": _grid_sample,
    "TensorScatter": _tensor_scatter,
}
