"""ONNX's pools, padding and transposed convolution, in the forms that IREE lowers rightly."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod

import numpy as np
from onnx import TensorProto, helper

from .onnx_quantized import stored
from .onnx_writer import NodeWriter

_IN_PLANE = "/in_plane"
_TO_THE_END = np.iinfo(np.int32).max
_BYTES = (TensorProto.UINT8, TensorProto.INT8)


def _ends(w: NodeWriter, count: int) -> tuple[list[int], list[int]]:
    pads = w.attribute("pads", [0] * 2 * count)
    return pads[:count], pads[count:]


def _spans(w: NodeWriter, kernel: list[int]) -> list[int]:
    gaps = w.attribute("dilations", [1] * len(kernel))
    return [(size - 1) * gap + 1 for size, gap in zip(kernel, gaps, strict=True)]


def _cropped(
    w: NodeWriter, x: str, before: Sequence[int], after: Sequence[int], axes: Sequence[int] = ()
) -> str:
    """Along those axes, or else along an image's."""
    ends = (-crop or _TO_THE_END for crop in after)
    axes = axes or range(2, 2 + len(before))
    return w("Slice", x, w.integers(*before), w.integers(*ends), w.integers(*axes))


def _pool(w: NodeWriter, x: str) -> str | None:
    """With ceil_mode, IREE keeps a window that starts in the padding, and averages over what hangs
    past it. It also fails where a window's only step leaves a part of the image unread."""
    kernel, image = w.attribute("kernel_shape"), w.shape(x, slice(2, None))
    if not image or w.attribute("auto_pad", b"NOTSET") != b"NOTSET" or not w.element(x):
        return None
    (before, after), spans = _ends(w, len(kernel)), _spans(w, kernel)
    strides, gaps = (w.attribute(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    rounds_up, counts_padding = w.attribute("ceil_mode", 0), w.attribute("count_include_pad", 0)
    steps, ends, counts = [], [], []
    for axis, size in enumerate(image):
        first, stride, padded = before[axis], strides[axis], before[axis] + size + after[axis]
        last = (padded - spans[axis] + (stride - 1) * rounds_up) // stride
        last -= rounds_up and last * stride >= first + size
        places = np.arange(last + 1)[:, None] * stride + np.arange(kernel[axis]) * gaps[axis]
        low, high = (0, padded) if counts_padding else (first, first + size)
        steps.append(last + 1)
        ends.append(last * stride + spans[axis] - first - size)
        counts.append(((low <= places) & (places < high)).sum(1))
    leaves_unread = any(
        n == 1 and end < pad for n, end, pad in zip(steps, ends, after, strict=True)
    )
    is_average = w.node.op_type == "AveragePool"
    if not (leaves_unread or (rounds_up and ends != after) or (is_average and before != after)):
        return None
    if w.shape(w.node.output[0], slice(2, None)) not in (None, steps):
        w.outdates_shapes = True
    if min(ends) < 0:
        x = _cropped(w, x, [0] * len(ends), [max(-end, 0) for end in ends])
    ends = [max(end, 0) for end in ends]
    window = {
        k: v for k, v in w.attributes.items() if k in ("kernel_shape", "strides", "dilations")
    }
    if not is_average:
        return w("MaxPool", x, pads=before + ends, **window)
    padded_image = w("Pad", x, w.integers(0, 0, *before, 0, 0, *ends))
    scales = prod(kernel) / reduce(np.multiply.outer, counts)
    dtype = helper.tensor_dtype_to_np_dtype(w.element(w.node.input[0]))
    return w("Mul", w("AveragePool", padded_image, **window), w.constant(scales, dtype))


def _max_pool(w: NodeWriter, x: str) -> str | list[str] | None:
    if any(w.node.output[1:]):
        return _with_indices(w, x)
    if w.element(x) not in _BYTES:
        return _pool(w, x)
    # IREE compares unsigned bytes as signed ones.
    return stored(w, w("MaxPool", w.cast(x, TensorProto.FLOAT), **w.attributes), w.element(x))


def _with_indices(w: NodeWriter, x: str) -> list[str] | None:
    """IREE counts them from the start of each plane, and ONNX from that of the tensor."""
    if w.node.output[1].endswith(_IN_PLANE) or (rank := w.rank(x)) is None:
        return None
    largest, indices = (name + _IN_PLANE for name in w.node.output)
    w.nodes.append(
        helper.make_node("MaxPool", [x], [largest, indices], w.node.name, **w.attributes)
    )
    if (shape := w.shape(x)) is None:
        raise NotImplementedError("it gives indices, and its input's size is a range")
    starts = np.arange(0, prod(shape), prod(shape[2:])).reshape(*shape[:2], *[1] * (rank - 2))
    return [largest, w("Add", indices, w.constant(starts, np.int64))]


def _conv_transpose(w: NodeWriter, x: str, filters: str, *bias: str) -> str | None:
    """IREE fails unless as much is cropped from each end, and that is given in `pads`."""
    kernel = w.attribute("kernel_shape") or w.shape(filters, slice(2, None))
    if not kernel:
        return None
    count, mode = len(kernel), w.attribute("auto_pad", b"NOTSET")
    (before, after), wanted = _ends(w, count), w.attribute("output_shape")
    if wanted or mode.startswith(b"SAME"):
        strides, image = np.array(w.attribute("strides", 1)), w.shape(x, slice(2, None))
        if wanted and not image:
            return None
        crops = _spans(w, kernel) + np.array(w.attribute("output_padding", 0)) - strides
        crops += strides * image - wanted[-count:] if wanted else 0
        if crops.min() < 0:
            return None
        before, after = (crops // 2).tolist(), (crops - crops // 2).tolist()
        before, after = (before, after) if mode == b"SAME_UPPER" else (after, before)
    elif before == after and not _is_depthwise(w, filters):
        return None
    kept = {k: v for k, v in w.attributes.items() if k not in ("pads", "auto_pad", "output_shape")}
    if _is_depthwise(w, filters):
        return _cropped(w, _over_spread_image(w, x, filters, bias), before, after)
    return _cropped(w, w("ConvTranspose", x, filters, *bias, **kept), before, after)


def _is_depthwise(w: NodeWriter, filters: str) -> bool:
    shape = w.shape(filters)
    is_static = w.shape(w.node.input[0], slice(1, None)) is not None
    return is_static and shape is not None and shape[0] == w.attribute("group", 1) > 1


def _over_spread_image(w: NodeWriter, x: str, filters: str, bias: Sequence[str]) -> str:
    """IREE fails on a depthwise ConvTranspose. It is a Conv over pixels with zeros between them."""
    (channels, *image), (_, copies, *kernel) = (
        w.shape(x, slice(1, None)) or [],
        w.shape(filters) or [],
    )
    count, spans = len(image), _spans(w, kernel)
    strides, gaps = (w.attribute(name, [1] * count) for name in ("strides", "dilations"))
    cells = w.reshape(x, 0, channels, *(n for size in image for n in (size, 1)))
    zeros = [0] * (4 + 2 * count) + [n for stride in strides for n in (0, stride - 1)]
    spread = w.reshape(
        w("Pad", cells, w.integers(*zeros)), 0, channels, *np.multiply(image, strides)
    )
    extra = np.array(w.attribute("output_padding", 0))
    margins = [0, 0, *np.subtract(spans, 1), 0, 0, *(np.subtract(spans, strides) + extra)]
    rows = w.reshape(filters, channels * copies, -1)
    flipped = w("Gather", rows, w.integers(*reversed(range(prod(kernel)))), axis=1)
    operands = w("Pad", spread, w.integers(*margins)), w.reshape(flipped, -1, 1, *kernel)
    return w("Conv", *operands, *bias, group=channels, dilations=gaps, kernel_shape=kernel)


def _pad(w: NodeWriter, x: str, pads: str = "", _fill: str = "", axes: str = "") -> str | None:
    """IREE fails on negative margins, reflections and most edges. A wrap hangs it."""
    mode, margins = w.attribute("mode", b"").decode(), w.array(pads)
    if (
        margins is None
        or (padded := w.array(axes) if axes else np.arange(len(margins) // 2)) is None
    ):
        return None
    if margins.min(initial=0) < 0:
        first_crops, last_crops = np.maximum(-margins, 0).reshape(2, -1).tolist()
        kept = _cropped(w, x, first_crops, last_crops, padded.tolist())
        return w("Pad", kept, w.integers(*margins.clip(0)), *w.node.input[2:], **w.attributes)
    if mode not in ("reflect", "wrap", "edge"):
        return None
    for axis, (before, after) in zip(padded.tolist(), margins.reshape(2, -1).T, strict=True):
        if not before and not after:
            continue
        # Counted from the nearer end, the places hold for any size that is large enough.
        (size,) = w.shape(w.node.input[0], slice(axis, axis + 1 or None)) or [
            2 * (before + after) + 2
        ]
        places = np.pad(np.arange(size), (before, after), mode)
        places -= size * (places > size // 2)
        first, last = (
            [w("Gather", x, w.integers(*part), axis=axis)] if len(part) else []
            for part in (places[:before], places[before + size :])
        )
        x = w("Concat", *first, x, *last, axis=axis)
    return x


WINDOW_OPS: dict[str, Callable[..., str | list[str] | None]] = {
    "MaxPool": _max_pool,
    "AveragePool": _pool,
    "Pad": _pad,
    "ConvTranspose": _conv_transpose,
}
