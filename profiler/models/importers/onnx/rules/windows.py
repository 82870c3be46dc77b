"""Pools, padding and transposed convolutions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from math import prod
from typing import Any

import numpy as np
from onnx_ir import DataType, Value

from ...workarounds import WindowAxis, spread_image, with_margins
from ..writer import UnsupportedError, Writer, array_of, dtype_of, rank_of, rule, static_shape

_IMAGE = slice(2, None)


def window_axes(image: Sequence[int], kernel: Sequence[int], **window: Any) -> list[WindowAxis]:
    count = len(kernel)
    strides, dilations = (window.get(name, [1] * count) for name in ("strides", "dilations"))
    pads = window.get("pads", [0] * 2 * count)
    return list(map(WindowAxis, image, kernel, strides, dilations, pads[:count], pads[count:]))


@rule("MaxPool")
def max_pool(w: Writer, x: Value, **window: Any) -> Value | list[Value] | None:
    if len(w.node.outputs) > 1:
        # IREE counts indices from the start of each plane, and ONNX from that of the tensor.
        if (shape := static_shape(x)) is None:
            raise UnsupportedError("it gives indices, and its input's size is a range")
        largest, indices = w.write_many(2, "MaxPool", x, is_final=True, **window)
        planes = np.arange(0, prod(shape), prod(shape[2:]))
        return [largest, indices + planes.reshape(*shape[:2], *[1] * len(shape[2:]))]
    if dtype_of(x) in (DataType.UINT8, DataType.INT8):  # IREE would compare them all as signed.
        largest = w.MaxPool(w.cast(x, DataType.FLOAT), **window)
        return w.cast(w.cast(largest, DataType.INT32), dtype_of(x))
    return None


@rule("MaxPool AveragePool")
def pool(
    w: Writer, x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Value | None:
    """With ceil_mode, IREE keeps a window that starts in the padding, and averages over what hangs
    past it. It also fails where a window's only step leaves a part of the image unread."""
    image, kernel = static_shape(x, _IMAGE), window["kernel_shape"]
    if not image or window.pop("auto_pad", "NOTSET") != "NOTSET":
        return None
    axes, ends, counts = window_axes(image, kernel, **window), [], []
    for axis in axes:
        edge = axis.before + axis.size
        last = (edge + axis.after - axis.span + (axis.stride - 1) * ceil_mode) // axis.stride
        if ceil_mode and last * axis.stride >= edge:
            last -= 1
        places = np.arange(last + 1)[:, None] * axis.stride + np.arange(0, axis.span, axis.dilation)
        low, high = (0, edge + axis.after) if count_include_pad else (axis.before, edge)
        ends.append(last * axis.stride + axis.span - edge)
        counts.append(((low <= places) & (places < high)).sum(1))
    before, after = [axis.before for axis in axes], [axis.after for axis in axes]
    is_average = w.node.op_type == "AveragePool"
    read = ends if ceil_mode else [axis.after_read for axis in axes]
    if read == after and (before == after or not is_average):
        return None
    window.pop("pads", None)
    if is_average:
        scales = w.constant(prod(kernel) / reduce(np.multiply.outer, counts), x.dtype)
        return w.AveragePool(with_margins(w, x, before, ends), **window) * scales
    cropped = with_margins(w, x, [0] * len(ends), [min(end, 0) for end in ends])
    return w.MaxPool(cropped, pads=before + [max(end, 0) for end in ends], **window)


@rule("ConvTranspose")
def conv_transpose(
    w: Writer, x: Value, filters: Value, *bias: Value, **window: Any
) -> Value | None:
    """IREE fails unless as much is cropped from each end, and that is given in `pads`."""
    shape, image = static_shape(filters), static_shape(x, _IMAGE)
    if shape is None:
        return None
    channels, _, *kernel = shape
    axes = window_axes(image or [0] * len(kernel), kernel, **window)
    extra = window.get("output_padding", [0] * len(kernel))
    mode, wanted = window.pop("auto_pad", "NOTSET"), window.pop("output_shape", None)
    is_depthwise = image and channels == window.get("group", 1) > 1
    if wanted or mode.startswith("SAME"):
        if wanted and not image:
            return None
        for place, axis in enumerate(axes):
            size = wanted[place - len(axes)] if wanted else axis.size * axis.stride
            crop = (axis.size - 1) * axis.stride + axis.span + extra[place] - size
            if crop < 0:
                return None
            first = crop // 2 if mode == "SAME_UPPER" else crop - crop // 2
            axes[place] = replace(axis, before=first, after=crop - first)
    elif all(axis.before == axis.after for axis in axes) and not is_depthwise:
        return None
    if not is_depthwise:
        whole = w.ConvTranspose(x, filters, *bias, **window | {"pads": None})
        return w.crop(whole, [axis.before for axis in axes], [axis.after for axis in axes])
    axes = [replace(axis, after=axis.after - n) for axis, n in zip(axes, extra, strict=True)]
    taps = list(reversed(range(prod(kernel))))
    flipped = w.reshape(w.Gather(w.reshape(filters, -1, len(taps)), taps, axis=1), -1, 1, *kernel)
    plain = {"group": channels, "dilations": window.get("dilations"), "kernel_shape": kernel}
    return w.Conv(spread_image(w, x, channels, axes), flipped, *bias, **plain)


@rule("Pad")
def pad(
    w: Writer,
    x: Value,
    pads: Value,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: Any = "constant",
) -> Value | None:
    """IREE fails on negative margins, reflections and most edges. A wrap hangs it."""
    given, padded_axes = array_of(pads), array_of(axes) if axes else np.arange(rank_of(x))
    if given is None or padded_axes is None:
        return None
    margins = np.zeros((2, rank_of(x)), np.int64)
    margins[:, padded_axes] = given.reshape(2, -1)
    if margins.min(initial=0) < 0:
        cropped = with_margins(w, x, *margins.clip(max=0).tolist())
        return w.Pad(cropped, margins.clip(min=0).ravel(), fill, mode=mode)
    if mode == "constant":
        return None
    for axis, (before, after) in enumerate(margins.T):
        if before or after:
            # Counted from the nearer end, the places hold for any size that is large enough.
            (size,) = static_shape(x, slice(axis, axis + 1)) or [2 * (before + after) + 2]
            places = np.pad(np.arange(size), (before, after), mode)
            places -= size * (places > size // 2)
            first = [w.Gather(x, places[:before], axis=axis)] if before else []
            last = [w.Gather(x, places[-after:], axis=axis)] if after else []
            x = w.Concat(*first, x, *last, axis=axis)
    return x
