"""Ops that join tensors, or read and write them at computed places."""

from functools import reduce
from itertools import product
from math import prod

import numpy as np
from onnx_ir import DataType, Value

from ..writer import Writer, rank_of, rule, static_shape


@rule("Concat")
def concat(w: Writer, *parts: Value, axis: int) -> Value | None:
    """IREE fails on a part that is always empty."""
    kept = [part for part in parts if 0 not in (static_shape(part) or ())]
    return w.Concat(*kept, axis=axis) if 0 < len(kept) < len(parts) else None


@rule("GridSample")
def grid_sample(
    w: Writer,
    x: Value,
    grid: Value,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Value | None:
    """IREE is wrong past the image's edges, and between two nearest pixels."""
    shape, grid_shape = (static_shape(each, slice(1, None)) for each in (x, grid))
    is_plain = padding_mode != "reflection" and "cubic" not in mode
    if not (shape and grid_shape and is_plain and x.dtype == grid.dtype == DataType.FLOAT):
        return None
    channels, *image = shape

    def taps(coordinate: Value, size: int) -> list[tuple[Value, Value]]:
        """Returns the pixels that a coordinate from -1 to 1 reads, each with its weight."""
        place = (coordinate + 1) * ((size - align_corners) / 2) - (1 - align_corners) / 2
        if padding_mode == "border":
            place = w.Clip(place, 0, size - 1)
        if mode == "nearest":
            near = [(w.Round(place), w.constant(1, x.dtype))]
        else:
            below = w.Floor(place)
            near = [(below, 1 - (place - below)), (below + 1, place - below)]
        inside = [w.Clip(pixel, 0, size - 1) for pixel, _ in near]
        return [
            (w.cast(clipped, DataType.INT64), w.Where(w.Equal(clipped, pixel), weight, 0))
            for clipped, (pixel, weight) in zip(inside, near, strict=True)
        ]

    points, pixels = w.reshape(grid, 0, 1, -1, len(image)), w.reshape(x, 0, channels, -1)
    coordinates = [w.Gather(points, np.int64(n), axis=3) for n in reversed(range(len(image)))]
    terms = []
    for corner in product(*map(taps, coordinates, image)):
        offsets = (place * prod(image[axis + 1 :]) for axis, (place, _) in enumerate(corner))
        places = w.Expand(reduce(w.Add, offsets), [1, channels, 1])
        values = w.GatherElements(pixels, places, axis=2)
        terms.append(reduce(w.Mul, (weight for _, weight in corner), values))
    return w.reshape(reduce(w.Add, terms), 0, channels, *grid_shape[:-1])


@rule("TensorScatter")
def tensor_scatter(
    w: Writer,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    """Each place of the cache takes the update's row that falls on it, if one does."""
    rank = rank_of(cache)
    axis %= rank
    length, count = w.size(cache, axis), w.size(update, axis)
    rows = w.reshape(w.count_to(length), *(-1 if each == axis else 1 for each in range(rank)))
    if starts:
        rows -= w.reshape(starts, -1, *[1] * (rank - 1))
    if mode == "circular":
        rows = w.Mod(rows, length)
    nearest = w.Max(w.Min(rows, count - 1), 0)
    spread = w.GatherElements(update, w.Expand(nearest, w.Shape(cache)), axis=axis)
    return w.Where(w.Equal(nearest, rows), spread, cache)
