"""Resize and GridSample, as weighted sums of pixels that tables point to."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from math import ceil
from typing import Any

import numpy as np
from onnx_ir import Shape, Value

from ..hidden_sizes.shapes import parts_of
from ..inference import refine
from ..writer import (
    FLOAT,
    INT64,
    UnsupportedError,
    Writer,
    array_of,
    dtype_of,
    rank_of,
    rule,
    size_of,
    static_shape,
)
from .empty import is_empty

_RADII = {"linear": 1, "cubic": 2}


def _weights(w: Writer, mode: str, offsets: Value, cubic_a: float = -0.75) -> Value:
    """Return the weight of a pixel at each offset from the place that is sampled."""
    d = w.Abs(offsets)
    if mode == "linear":
        return w.Max(1 - d, 0)
    near, far = (
        (d * (cubic_a + 2) - (cubic_a + 3)) * d * d + 1,
        (((d - 5) * d + 8) * d - 4) * cubic_a,
    )
    return w.Where(w.LessOrEqual(d, 1), near, w.Where(w.Less(d, 2), far, 0))


@dataclass(frozen=True)
class _Resize:
    """The attributes of a Resize."""

    antialias: int = 0
    axes: Sequence[int] = ()
    coordinate_transformation_mode: str = "half_pixel"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0
    keep_aspect_ratio_policy: str = "stretch"
    mode: str = "nearest"
    nearest_mode: str = "round_prefer_floor"

    def sources(
        self, w: Writer, old: Value, new: Value, scale: Value, box: Sequence[Value]
    ) -> Value:
        """Return where along the old axis each pixel of the new one lies."""
        pixels, old, new = (w.cast(each, FLOAT) for each in (w.count_to(new), old, new))
        centred, gaps = (pixels + 0.5) / scale - 0.5, w.Max(new - 1, 1)
        match self.coordinate_transformation_mode:
            case "half_pixel":
                return centred
            case "pytorch_half_pixel":
                return w.Where(w.Greater(new, 1), centred, 0)
            case "half_pixel_symmetric":
                return old / 2 * (1 - new / (old * scale)) + centred
            case "asymmetric":
                return pixels / scale
            case "tf_half_pixel_for_nn":
                return (pixels + 0.5) / scale
            case "align_corners":
                return pixels * (old - 1) / gaps
            case "tf_crop_and_resize":
                spread = box[0] * (old - 1) + pixels * (box[1] - box[0]) * (old - 1) / gaps
                return w.Where(w.Greater(new, 1), spread, (box[0] + box[1]) * (old - 1) / 2)
        raise UnsupportedError(f"{self.coordinate_transformation_mode} is not a mode of ONNX's")

    def nearest(self, w: Writer, places: Value, scale: Value) -> Value:
        return {
            "floor": w.Floor(places),
            "ceil": w.Ceil(places),
            "round_prefer_floor": w.Ceil(places - 0.5),
            "round_prefer_ceil": w.Floor(places + 0.5),
            "simple": w.Where(w.Less(scale, 1), w.Ceil(places), w.Floor(places)),
        }[self.nearest_mode]

    def sampled(self, w: Writer, x: Value, axis: int, places: Value, scale: Value) -> Value:
        last = w.cast(w.size(x, axis) - 1, FLOAT)
        if self.mode == "nearest":
            pixels = w.clamp(self.nearest(w, places, scale), 0, last)
            return w.Interpolate(x, w.Unsqueeze(w.cast(pixels, INT64), [0]), axis=axis)
        radius, density = _RADII[self.mode], w.constant(1, FLOAT)
        if self.antialias:  # The kernel widens as the image shrinks.
            known, density = array_of(scale), w.Min(scale, 1)
            widest = (
                size_of(x, axis) / (size_of(places, 0) - 0.5) if known is None else 1 / known.item()
            )
            radius = ceil(radius * max(widest, 1))
        pixels = w.Floor(places) + np.arange(1 - radius, radius + 1, dtype=np.float32)[:, None]
        weights = _weights(w, self.mode, (pixels - places) * density, self.cubic_coeff_a)
        inside = w.clamp(pixels, 0, last)
        if self.exclude_outside:
            weights = w.Where(w.Equal(inside, pixels), weights, 0)
        if self.exclude_outside or self.antialias:
            weights /= w.reduce("ReduceSum", weights, [0])
        return w.Interpolate(x, w.cast(inside, INT64), w.cast(weights, dtype_of(x)), axis=axis)


@rule("Upsample")
def upsample(w: Writer, x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    old = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return resize(w, x, None, scales, mode=mode, **old)


@rule("Resize")
def resize(
    w: Writer,
    x: Value,
    box: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    **attributes: Any,
) -> Value:
    how, rank, dtype = _Resize(**attributes), rank_of(x), dtype_of(x)
    if how.mode != "nearest" and not dtype.is_floating_point():
        return w.cast(resize(w, w.cast(x, FLOAT), box, scales, sizes, **attributes), dtype)
    axes = [axis % rank for axis in how.axes] or list(range(rank))
    olds = [w.size(x, axis) for axis in axes]
    news, factors = _sizes_and_scales(w, how, olds, None if is_empty(scales) else scales, sizes)
    for place, axis in enumerate(axes):
        known = static_shape(w.node.outputs[0], slice(axis, axis + 1))
        if known and array_of(news[place]) is None:
            news[place] = w.constant(known)
    crops, is_inside = how.coordinate_transformation_mode == "tf_crop_and_resize", []
    for place, (axis, old, new, scale) in enumerate(zip(axes, olds, news, factors, strict=True)):
        if not crops and array_of(scale) == 1:
            continue
        ends = [w.cast(w.at(box, at), FLOAT) for at in (place, place + len(axes)) if crops and box]
        places = how.sources(w, old, new, scale, ends)
        x = how.sampled(w, x, axis, places, scale)
        if crops:
            within = w.Equal(w.clamp(places, 0, w.cast(old - 1, FLOAT)), places)
            is_inside.append(w.along(within, axis, rank))
    return w.Where(reduce(w.And, is_inside), x, how.extrapolation_value) if crops else x


def _scaled(w: Writer, size: Value, scale: Value) -> Value:
    known = array_of(scale)
    if known is not None and known.item() % 1 == 0:
        return size * int(known.item())
    if known is not None and (parts := parts_of(known.item())):
        return size / parts
    return w.cast(w.Floor(w.cast(size, FLOAT) * scale), INT64)


def _sizes_and_scales(
    w: Writer, how: _Resize, olds: Sequence[Value], scales: Value | None, sizes: Value | None
) -> tuple[list[Value], list[Value]]:
    given = scales or sizes
    if not given:
        raise UnsupportedError("it has neither scales nor sizes")
    parts = [w.element(given, place) for place in range(len(olds))]
    lengths = [w.cast(old, FLOAT) for old in olds]
    if scales:
        return list(map(partial(_scaled, w), olds, parts)), parts
    ratios = [w.cast(new, FLOAT) / old for new, old in zip(parts, lengths, strict=True)]
    if how.keep_aspect_ratio_policy == "stretch":
        return parts, ratios
    ratio = w.Min(*ratios) if how.keep_aspect_ratio_policy == "not_larger" else w.Max(*ratios)
    return [w.cast(w.Floor(old * ratio + 0.5), INT64) for old in lengths], [ratio] * len(olds)


@rule("Interpolate")
def interpolate(w: Writer, x: Value, indices: Value, *_: Value, axis: int) -> None:
    """This op is ours, so its result's type is inferred here. See `emitters.interpolation`."""
    result, sizes = w.node.outputs[0], list(x.shape or ())
    result.type = x.type
    if sizes:
        sizes[axis] = indices.shape[1] if indices.shape is not None else None
        refine(result, Shape(sizes))


Taps = Sequence[tuple[Value, Value]]
"""The pixels that are read along one axis, each with its weight."""


def _sampled(w: Writer, x: Value, taps: Sequence[Taps]) -> Value:
    """Resample all the images' pixels as one row, with a tap for each corner. `x` is [batch,
    channel, ...], the taps are [batch, point], and the result is [1, all points, channel]."""
    pixels = w.Reshape(w.moved(x, 1, -1), w.sizes(1, -1, w.size(x, 1)))
    indices, weights = [], []
    for corner in product(*taps):
        offsets = w.along(w.count_to(w.size(x, 0)), 0, 2)
        for axis, (place, _) in enumerate(corner, 2):
            offsets = offsets * w.size(x, axis) + place
        indices.append(w.reshape(offsets, 1, -1))
        weights.append(w.reshape(reduce(w.Mul, (weight for _, weight in corner)), 1, -1))
    if len(indices) == 1:
        return w.Interpolate(pixels, indices[0], axis=1) * w.Unsqueeze(weights[0], [2])
    return w.Interpolate(pixels, w.Concat(*indices, axis=0), w.Concat(*weights, axis=0), axis=1)


def taps_at(
    w: Writer, place: Value, last: Value, mode: str = "linear"
) -> list[tuple[Value, Value]]:
    """Return the pixels around a place and their weights, which are zero outside the image."""
    return [_zero_outside(w, pixel, weight, last) for pixel, weight in _around(w, place, mode)]


def _around(w: Writer, place: Value, mode: str) -> Taps:
    if mode == "nearest":
        return [(w.Round(place), w.constant(1, place.dtype))]
    pixels = [w.Floor(place) + step for step in range(1 - _RADII[mode], _RADII[mode] + 1)]
    return [(pixel, _weights(w, mode, pixel - place)) for pixel in pixels]


def _zero_outside(w: Writer, pixel: Value, weight: Value, last: Value) -> tuple[Value, Value]:
    is_inside = w.And(w.GreaterOrEqual(pixel, 0), w.LessOrEqual(pixel, last))
    return w.cast(w.Where(is_inside, pixel, 0), INT64), w.Where(is_inside, weight, 0)


@rule("GridSample")
def grid_sample(
    w: Writer,
    x: Value,
    grid: Value,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Value:
    """IREE is wrong past the image's edges, and between two nearest pixels."""
    mode, count, dtype = mode.removeprefix("bi"), rank_of(x) - 2, dtype_of(x)
    wide = dtype if dtype.is_floating_point() else dtype_of(grid)
    points, half = w.reshape(w.cast(grid, wide), 0, -1, count), (1 - align_corners) / 2

    def taps(axis: int) -> Taps:
        last = w.cast(w.size(x, 2 + axis) - 1, wide)
        extent = last + 2 * half

        def padded(place: Value) -> Value:
            if padding_mode == "reflection":
                period = w.Max(extent * 2, 1)
                turn = place + half - w.Floor((place + half) / period) * period
                place = extent - w.Abs(turn - extent) - half
            return place if padding_mode == "zeros" else w.clamp(place, 0, last)

        place = (w.at(points, count - 1 - axis, 2) + 1) * (extent / 2) - half
        if mode != "cubic":
            return taps_at(w, padded(place), last, mode)
        return [
            _zero_outside(w, padded(pixel), weight, last)
            for pixel, weight in _around(w, place, mode)
        ]

    total = _sampled(w, w.cast(x, wide), list(map(taps, range(count))))
    total = w.Reshape(total, w.sizes(w.Shape(grid, end=-1), w.size(x, 1)))
    return w.cast(w.moved(total, -1, 1), dtype)


@rule("AffineGrid")
def affine_grid(w: Writer, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    count, dtype = size_of(theta, 1), dtype_of(theta)
    columns = w.reshape(theta, 0, *[1] * count, count, count + 1)
    total, shape = w.at(columns, count, -1), w.declared_shape
    for axis in range(count):
        length = w.constant([shape[1 + axis]]) if shape else w.element(size, 2 + axis)
        centred = w.cast(w.count_to(length) * 2 + 1 - length, dtype)
        places = centred / w.cast(w.Max(length - align_corners, 1), dtype)
        total += w.at(columns, count - 1 - axis, -1) * w.along(places, axis, count + 1)
    return total
