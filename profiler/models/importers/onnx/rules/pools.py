"""Pools. IREE is right only about plain ones."""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from math import inf, prod
from typing import Any

import numpy as np
from onnx_ir import DataType, Value

from ...workarounds import WindowAxis, with_margins
from ..writer import FLOAT, INT64, Writer, dtype_of, rank_of, rule, sizes_of, static_shape
from .windows import IMAGE, padded_to_same, window_axes, with_explicit_pads


def _steps(axis: WindowAxis, ceil_mode: int) -> int:
    """With ceil_mode a last window may hang over the end, but it may not start in the padding."""
    edge = axis.before + axis.size
    last = (edge + axis.after - axis.span + (axis.stride - 1) * ceil_mode) // axis.stride
    return last if ceil_mode and last * axis.stride >= edge else last + 1


def _end_margins(axes: Sequence[WindowAxis], ceil_mode: int) -> list[int]:
    """Return how far each axis's last window reaches past the image."""
    return [(_steps(a, ceil_mode) - 1) * a.stride + a.span - a.before - a.size for a in axes]


@rule("MaxPool AveragePool LpPool")
def automatic_pads(w: Writer, x: Value, **window: Any) -> Sequence[Value] | None:
    if "auto_pad" not in window:
        return None
    explicit = with_explicit_pads(x, window["kernel_shape"], window)
    if "auto_pad" in explicit:
        return None
    return w.write_many(len(w.node.outputs), w.node.op_type, x, **explicit)


@rule("MaxPool")
def max_pool(w: Writer, x: Value, *, storage_order: int = 0, **window: Any) -> Any:
    if dtype_of(x) in (DataType.UINT8, DataType.INT8):  # IREE would compare them all as signed.
        largest, *indices = w.again(w.cast(x, FLOAT))
        return [w.cast(largest, dtype_of(x)), *indices]
    if len(w.node.outputs) == 1:
        return w.MaxPool(x, **window) if storage_order else None
    # The first tap that holds the maximum gives the index, which counts through the whole tensor.
    image, largest = sizes_of(x, 2), w.MaxPool(x, **window)
    axes = window_axes(image, window["kernel_shape"], **window)
    before, ends = [axis.before for axis in axes], _end_margins(axes, window.get("ceil_mode", 0))
    pixels = np.arange(prod(image)).reshape(image, order="F" if storage_order else "C")
    places = with_margins(w, w.constant(pixels + 1), before, ends) - 1
    result = w.constant(0, INT64)
    taps = zip(
        _taps(w, with_margins(w, x, before, ends), axes), _taps(w, places, axes), strict=True
    )
    for values, own in reversed(list(taps)):
        result = w.Where(w.And(w.Equal(values, largest), w.Greater(own, -1)), own, result)
    planes = w.indices(x, 0) * w.size(x, 1) + w.indices(x, 1)
    return [largest, result + planes * prod(image)]


def _taps(w: Writer, padded: Value, axes: Sequence[WindowAxis]) -> list[Value]:
    """Returns, for each place in the window, what it reads at every step."""
    along, strides = list(range(-len(axes), 0)), [axis.stride for axis in axes]
    taps = []
    for starts in product(*(range(0, axis.span, axis.dilation) for axis in axes)):
        ends = [at + 1 - axis.span or 2**31 for at, axis in zip(starts, axes, strict=True)]
        taps.append(w.Slice(padded, starts, ends, along, strides))
    return taps


@rule("MaxPool AveragePool")
def pool(
    w: Writer, x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Value | None:
    """With ceil_mode, IREE keeps a window that starts in the padding, and averages over what hangs
    past it. It also fails where a window's only step leaves a part of the image unread."""
    image, kernel = static_shape(x, IMAGE), window["kernel_shape"]
    if not image:
        return _dynamic_pool(w, x, ceil_mode, count_include_pad, window)
    axes = window_axes(image, kernel, **window)
    before, after = [axis.before for axis in axes], [axis.after for axis in axes]
    ends, is_average = _end_margins(axes, ceil_mode), w.node.op_type == "AveragePool"
    read = ends if ceil_mode else [axis.after_read for axis in axes]
    is_dilated = any(axis.dilation > 1 for axis in axes)
    is_even = before == after and not (any(before) and (is_dilated or len(axes) != 2))
    if read == after and (is_even or not is_average):
        return None
    window.pop("pads", None)
    if not is_average:
        cropped = with_margins(w, x, [0] * len(ends), [min(end, 0) for end in ends])
        return w.MaxPool(cropped, pads=before + [max(end, 0) for end in ends], **window)
    counts = []
    for axis in axes:
        starts, edge = np.arange(_steps(axis, ceil_mode)) * axis.stride, axis.before + axis.size
        places = starts[:, None] + np.arange(0, axis.span, axis.dilation)
        low, high = (0, edge + axis.after) if count_include_pad else (axis.before, edge)
        counts.append(((low <= places) & (places < high)).sum(1))
    scales = w.constant(prod(kernel) / reduce(np.multiply.outer, counts), x.dtype)
    return w.AveragePool(with_margins(w, x, before, ends), **window) * scales


def _dynamic_pool(
    w: Writer, x: Value, ceil_mode: int, count_include_pad: int, window: dict[str, Any]
) -> Value | None:
    """IREE miscounts a dynamic size that is padded unevenly. With ceil_mode, this pads for the most
    that any size needs, and drops the steps that this size does not have."""
    is_average, count = w.node.op_type == "AveragePool", len(window["kernel_shape"])
    axes, mode = window_axes([0] * count, window["kernel_shape"], **window), window.get("auto_pad")
    before, after = [axis.before for axis in axes], [axis.after for axis in axes]
    if not (ceil_mode or mode or before != after or (is_average and any(before))):
        return None

    def pooled(y: Value, fill: float, beyond: float) -> Value:
        y = padded_to_same(w, y, axes, mode, fill) if mode else w.pad(y, before, after, fill)
        if ceil_mode and not mode:
            y = w.pad(y, [0] * count, [axis.stride - 1 for axis in axes], beyond)
        plain = {name: window.get(name) for name in ("kernel_shape", "strides", "dilations")}
        return w.write(w.node.op_type, y, **plain)

    if is_average:
        ones = w.full(w.sizes(1, 1, w.Shape(x, start=2)), 1, dtype_of(x))
        result = pooled(x, 0, 0) / pooled(ones, count_include_pad, 0)
    else:
        result = pooled(x, -inf, -inf)
    for place, axis in enumerate(axes, 2):
        if ceil_mode and axis.after + axis.stride > axis.span:
            steps = (w.size(x, place) + (axis.before + axis.stride - 1)) / axis.stride
            result = w.Slice(result, [0], steps, [place])
    return result


@rule("LpPool")
def lp_pool(w: Writer, x: Value, *, p: int = 2, ceil_mode: int = 0, **window: Any) -> Value:
    axes = window_axes(sizes_of(x, 2), window["kernel_shape"], **window)
    powers = with_margins(
        w, w.Pow(w.Abs(x), p), [a.before for a in axes], _end_margins(axes, ceil_mode)
    )
    means = w.AveragePool(powers, **window | {"pads": None})
    return w.Pow(means * prod(window["kernel_shape"]), 1 / p)


@rule("GlobalLpPool")
def global_lp_pool(w: Writer, x: Value, *, p: int = 2) -> Value:
    return w.Pow(w.reduce("ReduceSum", w.Pow(w.Abs(x), p), range(2, rank_of(x))), 1 / p)


@rule("GlobalAveragePool GlobalMaxPool")
def global_pool(w: Writer, x: Value) -> Value | None:
    if rank_of(x) == 4 and static_shape(x, IMAGE):
        return None
    op = "ReduceMax" if w.node.op_type == "GlobalMaxPool" else "ReduceMean"
    return w.reduce(op, x, range(2, rank_of(x)))
