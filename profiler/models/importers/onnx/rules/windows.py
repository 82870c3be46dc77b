"""The geometry of windows, and convolutions."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from onnx_ir import Shape, Value

from ...workarounds import WindowAxis, spread_image, with_margins
from ..inference import refine
from ..writer import Writer, dtype_of, list_of, rank_of, rule, size_of, sizes_of, static_shape

IMAGE = slice(2, None)
_ANY_LARGE_SIZE = 2**30


def window_axes(image: Sequence[int], kernel: Sequence[int], **window: Any) -> list[WindowAxis]:
    count = len(kernel)
    strides, dilations = (window.get(name, [1] * count) for name in ("strides", "dilations"))
    pads = window.get("pads", [0] * 2 * count)
    return list(map(WindowAxis, image, kernel, strides, dilations, pads[:count], pads[count:]))


def with_explicit_pads(x: Value, kernel: Sequence[int], window: dict[str, Any]) -> dict[str, Any]:
    """Turn auto_pad into pads. It stays if they depend on a dynamic size."""
    rest = {name: value for name, value in window.items() if name != "auto_pad"}
    if not (mode := window.get("auto_pad", "NOTSET")).startswith("SAME"):
        return rest | {"pads": [0] * 2 * len(kernel)} if mode == "VALID" else rest
    image = static_shape(x, IMAGE)
    axes = window_axes(image or [1] * len(kernel), kernel, **rest)
    if not image and any(axis.stride > 1 for axis in axes):
        return window
    totals = [max(axis.span - 1 - (axis.size - 1) % axis.stride, 0) for axis in axes]
    less, more = [n // 2 for n in totals], [n - n // 2 for n in totals]
    return rest | {"pads": less + more if mode == "SAME_UPPER" else more + less}


@rule("Conv")
def conv(w: Writer, x: Value, filters: Value, *bias: Value, **window: Any) -> Value | None:
    if "auto_pad" not in window:
        return None
    explicit = with_explicit_pads(x, sizes_of(filters, 2), window)
    return None if "auto_pad" in explicit else w.Conv(x, filters, *bias, **explicit)


@rule("Conv")
def conv_of_one_step(w: Writer, x: Value, filters: Value, *bias: Value, **window: Any) -> Any:
    """Crop what a window's only step leaves unread. IREE fails on that, or fuses the op before
    into this one and then computes only the part that is read."""
    if "auto_pad" in window or x.shape is None:
        return None
    sizes = [size if isinstance(size, int) else _ANY_LARGE_SIZE for size in x.shape[IMAGE]]
    axes = window_axes(sizes, sizes_of(filters, 2), **window)
    if all(axis.after_read == axis.after for axis in axes):
        return None
    read = with_margins(w, x, [axis.before for axis in axes], [axis.after_read for axis in axes])
    return w.Conv(read, filters, *bias, **window | {"pads": None})


@rule("Conv")
def grouped_conv(
    w: Writer, x: Value, filters: Value, bias: Value | None = None, *, group: int = 1, **window: Any
) -> Value | None:
    """Take the place of the grouped convolutions that IREE fails to compile."""
    if group == 1:
        return None
    (count, depth, *kernel), rank = sizes_of(filters), rank_of(x)
    if rank == 5:
        fails = depth == 1 or not static_shape(x)
    else:
        fails = (count, depth) != (group, 1) and not static_shape(x, IMAGE)
    if not fails:
        return None
    axes, mode = window_axes([0] * len(kernel), kernel, **window), window.get("auto_pad")
    before, after = [axis.before for axis in axes], [axis.after for axis in axes]
    x = padded_to_same(w, x, axes, mode, 0) if mode else with_margins(w, x, before, after)
    steps = {"strides": [a.stride for a in axes], "dilations": [a.dilation for a in axes]}
    result = w.GroupedConv(x, filters, group=group, **steps)
    return result + w.along(bias, 1, rank) if bias else result


@rule("GroupedConv")
def type_of_grouped_conv(w: Writer, x: Value, filters: Value, **window: Any) -> None:
    """This op is ours, so its result's type is inferred here. See `importers.convolution`."""
    (count, _, *kernel), (images, _, *image) = sizes_of(filters), x.shape
    sizes = (
        (size - axis.span) // axis.stride + 1 if isinstance(size, int) else None
        for size, axis in zip(image, window_axes([0] * len(kernel), kernel, **window), strict=True)
    )
    w.node.outputs[0].type = x.type
    refine(w.node.outputs[0], Shape([images, count, *sizes]))


def padded_to_same(
    w: Writer, x: Value, axes: Sequence[WindowAxis], mode: str, fill: float
) -> Value:
    """Pad by the most that any size needs, and cut out what auto_pad gives this size."""
    most = [axis.span - 1 for axis in axes]
    padded = w.pad(x, most, most, fill)
    for place, axis in enumerate(axes, 2):
        size = w.size(x, place)
        total = w.Max(axis.span - 1 - w.Mod(size - 1, axis.stride, fmod=1), 0)
        start = axis.span - 1 - (total + int(mode == "SAME_LOWER")) / 2
        padded = w.Slice(padded, start, start + size + total, [place])
    return padded


@rule("ConvTranspose")
def conv_transpose(w: Writer, x: Value, filters: Value, *bias: Value, **window: Any) -> Value:
    """IREE fails unless as much is cropped from each end, and that is given in `pads`."""
    channels, _, *kernel = sizes_of(filters)
    image = sizes_of(x, 2) if "output_shape" in window else static_shape(x, IMAGE)
    axes = window_axes(image or [0] * len(kernel), kernel, **window)
    extra = window.get("output_padding", [0] * len(kernel))
    mode, wanted = window.pop("auto_pad", "NOTSET"), window.pop("output_shape", None)
    groups = window.get("group", 1)
    # IREE fails on groups of single channels, and on groups of volumes whose size is dynamic.
    is_spread = groups > 1 and (channels == groups or len(kernel) == 3)
    if wanted or mode.startswith("SAME"):
        for place, axis in enumerate(axes):
            size = wanted[place - len(axes)] if wanted else axis.size * axis.stride
            crop = (axis.size - 1) * axis.stride + axis.span + extra[place] - size
            first = max(crop // 2 if mode == "SAME_UPPER" else crop - crop // 2, 0)
            axes[place] = replace(axis, before=first, after=crop - first)
    elif all(axis.before == axis.after for axis in axes) and not is_spread:
        return w.ConvTranspose(x, filters, *bias, **window, is_final=True)
    if not is_spread:
        grown = [n - min(axis.after, 0) for axis, n in zip(axes, extra, strict=True)]
        whole = w.ConvTranspose(
            x, filters, *bias, **window | {"pads": None, "output_padding": grown}
        )
        return w.crop(whole, [axis.before for axis in axes], [max(axis.after, 0) for axis in axes])
    axes = [replace(axis, after=axis.after - n) for axis, n in zip(axes, extra, strict=True)]
    taps = list(reversed(range(prod(kernel))))
    flipped = w.Gather(w.reshape(filters, groups, channels // groups, -1, len(taps)), taps, axis=3)
    flipped = w.reshape(w.moved(flipped, 1, 2), -1, channels // groups, *kernel)
    plain = {"group": groups, "dilations": window.get("dilations"), "kernel_shape": kernel}
    cells = w.Unsqueeze(x, list(range(3, 2 + 2 * len(axes), 2)))
    sizes = (w.size(x, place) * axis.stride for place, axis in enumerate(axes, 2))
    shape = w.sizes(w.size(x, 0), channels, *sizes)
    spread = spread_image(w, cells, axes, lambda padded: w.Reshape(padded, shape))
    return w.Conv(spread, flipped, *bias, **plain)


@rule("Col2Im")
def col2im(w: Writer, x: Value, image: Value, block: Value, **window: Any) -> Value:
    """Add each block's elements to the pixels that they were cut from."""
    sizes = (w.declared_shape or [])[2:] or list_of(image, "image_shape")
    axes = window_axes(sizes, list_of(block, "block_shape"), **window)
    whole = [axis.before + axis.size + axis.after for axis in axes]
    pixels = np.arange(prod(whole)).reshape(whole)
    windows = np.lib.stride_tricks.sliding_window_view(pixels, [axis.span for axis in axes])
    steps = [axis.stride for axis in axes] + [axis.dilation for axis in axes]
    taps = prod(axis.kernel for axis in axes)
    places = windows[tuple(slice(None, None, step) for step in steps)].reshape(-1, taps).T.ravel()
    channels = size_of(x, 1) // taps
    flat = w.reshape(x, 0, channels, places.size)
    zeros = w.full(w.sizes(w.size(x, 0), channels, pixels.size), 0, dtype_of(x))
    sums = w.ScatterElements(zeros, w.Expand(places, w.Shape(flat)), flat, axis=2, reduction="add")
    before, after = [axis.before for axis in axes], [axis.after for axis in axes]
    return w.crop(w.reshape(sums, 0, 0, *whole), before, after)
