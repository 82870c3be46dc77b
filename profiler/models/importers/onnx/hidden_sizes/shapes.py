"""The shapes that ONNX's own inference loses, since they are computed from dynamic sizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .....core.arrays import Array
from .....core.sizes import Shape, Size, ceil_divided, count_of, floor_divided, is_at_most, quotient
from ..writer import array_of
from .elements import greatest, is_less, least, numbers_of

Sizes = Sequence[Size | None]
"""A size that is not known is None."""


@dataclass(frozen=True)
class Known:
    """This holds what is known of a node's inputs."""

    node: ir.Node
    shapes: Sequence[Shape | None]
    elements: Sequence[Array | None]

    def sizes(self, place: int) -> list[Size | None] | None:
        array = self.elements[place] if place < len(self.elements) else None
        return None if array is None else list(array.ravel())

    def numbers(self, place: int, default: Sequence[int]) -> Sequence[int] | None:
        is_given = place < len(self.node.inputs) and self.node.inputs[place]
        return numbers_of(self.elements[place]) if is_given else default


def shape_after(known: Known) -> Sizes | None:
    """Return the shape of the node's first result, or None to leave that to ONNX."""
    infer, first = _SHAPES.get(known.node.op_type), known.shapes[0] if known.shapes else None
    try:
        return infer(known, first) if infer and first is not None else None
    except (ValueError, IndexError):  # A later stage says what is wrong with the node.
        return None


def _reshape(known: Known, shape: Shape) -> Sizes | None:
    if (wanted := known.sizes(1)) is None:
        return None
    if not known.node.attributes.get_int("allowzero"):
        wanted = [shape[axis] if size == 0 else size for axis, size in enumerate(wanted)]
    wanted = [size if size in (None, -1) or is_at_most(0, size or 0) else None for size in wanted]
    others = [size for size in wanted if size is not None and size != -1]
    rest = quotient(count_of(shape), count_of(others)) if len(others) == len(wanted) - 1 else None
    return [rest if size == -1 else size for size in wanted]


def _expand(known: Known, shape: Shape) -> Sizes | None:
    if (wanted := known.sizes(1)) is None:
        return None
    rank = max(len(shape), len(wanted))
    pairs = zip(*([*[1] * rank, *each][len(each) :] for each in (shape, wanted)), strict=True)
    return [b if a == 1 else a if b in (1, a) or isinstance(a, int) else None for a, b in pairs]


def _range(known: Known, _: Shape) -> Sizes | None:
    start, limit, step = ((known.sizes(place) or [None])[0] for place in range(3))
    if start is None or limit is None or not isinstance(step, int) or step < 1:
        return None
    return [greatest(ceil_divided(limit - start, step), 0)]


def _place_in(size: Size, index: Size | None) -> Size | None:
    if index is None or (is_negative := is_less(index, 0)) is None:
        return None
    return greatest(index + size, 0) if is_negative else least(index, size)


def _slice(known: Known, shape: Shape) -> Sizes | None:
    starts, ends = known.sizes(1) or [], known.sizes(2) or []
    axes, steps = known.numbers(3, range(len(starts))), known.numbers(4, [1] * len(starts))
    if not starts or axes is None or steps is None:
        return None
    result: list[Size | None] = list(shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        first, stop, size = _place_in(shape[axis], start), _place_in(shape[axis], end), shape[axis]
        if step < 1:
            is_flip = (start, step) == (-1, -1) and end is not None and is_at_most(end, -size - 1)
            result[axis] = size if is_flip else None
        elif first is None or stop is None:
            result[axis] = None
        else:
            result[axis] = greatest(ceil_divided(stop - first, step), 0)
    return result


def _pad(known: Known, shape: Shape) -> Sizes | None:
    pads, axes = known.sizes(1), known.numbers(3, range(len(shape)))
    if pads is None or axes is None:
        return None
    result: list[Size | None] = list(shape)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        result[axis] = None if before is None or after is None else shape[axis] + before + after
    return result


def _concat(known: Known, shape: Shape) -> Sizes | None:
    along = known.node.attributes.get_int("axis", 0) % len(shape)
    shapes = [each for each in known.shapes if each is not None]
    total = sum(each[along] for each in shapes) if len(shapes) == len(known.shapes) else None
    return [total if axis == along else size for axis, size in enumerate(shape)]


def _tile(known: Known, shape: Shape) -> Sizes | None:
    pairs = zip(shape, known.sizes(1) or (), strict=True)
    return [None if count is None else size * count for size, count in pairs]


def _flatten(known: Known, shape: Shape) -> Sizes:
    axis = known.node.attributes.get_int("axis", 1)
    return [count_of(shape[:axis]), count_of(shape[axis:])]


def _window(known: Known, shape: Shape) -> Sizes | None:
    given, count = {name: a.value for name, a in known.node.attributes.items()}, len(shape) - 2
    is_padded_as_given = given.get("auto_pad", "NOTSET") == "NOTSET"
    if not is_padded_as_given or given.get("ceil_mode") or "output_shape" in given:
        return None
    kernel = given.get("kernel_shape") or (known.shapes[1] or ())[2:]
    strides, dilations = (given.get(name, [1] * count) for name in ("strides", "dilations"))
    pads, extra = given.get("pads", [0] * 2 * count), given.get("output_padding", [0] * count)
    result: list[Size | None] = [shape[0], None]
    for axis, size in enumerate(shape[2:]):
        span = (kernel[axis] - 1) * dilations[axis] + 1 - pads[axis] - pads[count + axis]
        if known.node.op_type == "ConvTranspose":
            result.append((size - 1) * strides[axis] + span + extra[axis])
        else:
            result.append(floor_divided(size - span, strides[axis]) + 1)
    return result


def parts_of(scale: float) -> int:
    """Return k for a scale of 1/k that was not rounded down, since that divides exactly, or 0."""
    parts = round(1 / scale) if scale > 0 else 0
    return parts if parts and np.float32(1 / parts) == scale and scale * parts >= 1 else 0


def _resize(known: Known, shape: Shape) -> Sizes | None:
    attributes = known.node.attributes
    policy = attributes.get_string("keep_aspect_ratio_policy", "stretch")
    if "axes" in attributes or policy != "stretch":
        return None
    if wanted := known.sizes(3):
        return wanted
    if (scales := array_of(known.node.inputs[2])) is None:
        return None

    def scaled(size: Size, scale: float) -> Size | None:
        if scale % 1 == 0:
            return size * int(scale)
        return floor_divided(size, parts) if (parts := parts_of(scale)) else None

    return [scaled(*pair) for pair in zip(shape, scales.tolist(), strict=True)]


def _stft(known: Known, shape: Shape) -> Sizes | None:
    step = known.numbers(1, ())
    length = known.numbers(3, ()) or [*known.shapes, None][2]
    if not step or not length:
        return None
    return [shape[0], floor_divided(shape[1] - length[0], step[0]) + 1, None, 2]


_SHAPES: dict[str, Callable[[Known, Shape], Sizes | None]] = {
    "Reshape": _reshape,
    "Expand": _expand,
    "ConstantOfShape": lambda known, _: known.sizes(0),
    "Range": _range,
    "Slice": _slice,
    "Pad": _pad,
    "Concat": _concat,
    "Tile": _tile,
    "Flatten": _flatten,
    **dict.fromkeys(("Conv", "ConvTranspose", "MaxPool", "AveragePool"), _window),
    "Resize": _resize,
    "STFT": _stft,
}
