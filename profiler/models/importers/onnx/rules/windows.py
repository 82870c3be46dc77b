"""The geometry of windows, and convolutions."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from onnx_ir import Value

from ...workarounds import WindowAxis, spread_image, with_margins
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


def _channels_a_group(op: str, filters: Value, group: int) -> int:
    return size_of(filters, 1) if op == "Conv" else size_of(filters, 0) // group


def _fails_in_groups(op: str, x: Value, filters: Value, group: int) -> bool:
    """Tell whether IREE fails to compile this grouped convolution."""
    has_single_channels = _channels_a_group(op, filters, group) == 1
    if op == "ConvTranspose":
        is_spread = size_of(filters, 1) == 1 and static_shape(x, IMAGE)  # See `conv_transpose`.
        return has_single_channels and not static_shape(x) and not is_spread
    if rank_of(x) == 5:
        return has_single_channels or not static_shape(x)
    is_depthwise = has_single_channels and size_of(filters, 0) == group
    return not is_depthwise and not static_shape(x, slice(-1, None))


@rule("Conv ConvTranspose")
def conv_by_group(w: Writer, *inputs: Value, group: int = 1, **window: Any) -> Value | None:
    op = w.node.op_type
    if group == 1 or not _fails_in_groups(op, inputs[0], inputs[1], group):
        return None

    def share(x: Value, axis: int, place: int) -> Value:
        count = _channels_a_group(op, inputs[1], group) if axis else size_of(x, 0) // group
        return w.part(x, place * count, (place + 1) * count, axis)

    pairs = list(zip(filter(None, inputs), (1, 0, 0), strict=False))
    parts = (w.write(op, *(share(*pair, n) for pair in pairs), **window) for n in range(group))
    return w.Concat(*parts, axis=1)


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


@rule("ConvTranspose")
def conv_transpose(w: Writer, x: Value, filters: Value, *bias: Value, **window: Any) -> Value:
    """IREE fails unless as much is cropped from each end, and that is given in `pads`."""
    channels, _, *kernel = sizes_of(filters)
    image = sizes_of(x, 2) if "output_shape" in window else static_shape(x, IMAGE)
    axes = window_axes(image or [0] * len(kernel), kernel, **window)
    extra = window.get("output_padding", [0] * len(kernel))
    mode, wanted = window.pop("auto_pad", "NOTSET"), window.pop("output_shape", None)
    is_depthwise = image and channels == window.get("group", 1) > 1
    if wanted or mode.startswith("SAME"):
        for place, axis in enumerate(axes):
            size = wanted[place - len(axes)] if wanted else axis.size * axis.stride
            crop = (axis.size - 1) * axis.stride + axis.span + extra[place] - size
            first = max(crop // 2 if mode == "SAME_UPPER" else crop - crop // 2, 0)
            axes[place] = replace(axis, before=first, after=crop - first)
    elif all(axis.before == axis.after for axis in axes) and not is_depthwise:
        return w.ConvTranspose(x, filters, *bias, **window, is_final=True)
    if not is_depthwise:
        grown = [n - min(axis.after, 0) for axis, n in zip(axes, extra, strict=True)]
        whole = w.ConvTranspose(
            x, filters, *bias, **window | {"pads": None, "output_padding": grown}
        )
        return w.crop(whole, [axis.before for axis in axes], [max(axis.after, 0) for axis in axes])
    axes = [replace(axis, after=axis.after - n) for axis, n in zip(axes, extra, strict=True)]
    taps = list(reversed(range(prod(kernel))))
    flipped = w.reshape(w.Gather(w.reshape(filters, -1, len(taps)), taps, axis=1), -1, 1, *kernel)
    plain = {"group": channels, "dilations": window.get("dilations"), "kernel_shape": kernel}
    return w.Conv(spread_image(w, x, channels, axes), flipped, *bias, **plain)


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
