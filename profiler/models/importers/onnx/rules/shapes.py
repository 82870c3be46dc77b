"""Ops that reshape, slice and pad.

Where a model feeds such an op its axes or sizes, the shape that the model declares for the result
stands in for them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import DataType, Value

from ...workarounds import shape_by_way_of_a_vector, with_margins
from ..hidden_sizes.following import NEVER_CROPS
from ..writer import (
    INT64,
    UnsupportedError,
    Writer,
    array_of,
    dtype_of,
    list_of,
    rank_of,
    rule,
    size_of,
    static_shape,
)


def is_fed(value: Value | None) -> bool:
    return value is not None and value.const_value is None


@rule("Reshape Squeeze Unsqueeze")
def fed_reshape(w: Writer, x: Value, given: Value | None = None, **_: Any) -> Value | None:
    if is_fed(given) and w.declared_shape is not None and static_shape(x) is not None:
        return w.reshape(x, *w.declared_shape)
    if given and w.node.op_type != "Reshape":
        list_of(given, "axes")
    return None


@rule("Reshape")
def upgraded_softmax(w: Writer, rows: Value, shape: Value, **form: Any) -> Value | None:
    """ONNX's upgrade flattens the input of an old Softmax, which would hide an attention."""
    softmax = rows.producer()
    maker = softmax and softmax.op_type == "Softmax" and softmax.inputs[0].producer()
    if not (softmax and maker and maker.op_type == "Flatten") or w.opset < 13:
        return None
    x, axis = maker.inputs[0], maker.attributes.get_int("axis", 1)
    if axis not in (-1, rank_of(x) - 1) or softmax.attributes.get_int("axis", -1) not in (-1, 1):
        return None
    return w.Reshape(w.Softmax(x, axis=-1), shape, **form)


@rule("Reshape")
def merging_reshape(w: Writer, x: Value, *_: Value, **form: Any) -> Value | None:
    shape = shape_by_way_of_a_vector(x.shape or (), w.node.outputs[0].shape or ())
    return w.Reshape(w.Reshape(x, [-1]), shape) if shape else None


@rule("Flatten")
def flatten(w: Writer, x: Value, *, axis: int = 1) -> Value | None:
    return w.reshape(x, *w.declared_shape) if w.declared_shape and static_shape(x) else None


@rule("Expand")
def fed_expand(w: Writer, x: Value, shape: Value) -> Value | None:
    return w.Expand(x, w.declared_shape) if is_fed(shape) and w.declared_shape else None


@rule("Tile")
def fed_tile(w: Writer, x: Value, repeats: Value) -> Value | None:
    shape, tile = w.declared_shape, static_shape(x)
    return w.Tile(x, np.floor_divide(shape, tile)) if is_fed(repeats) and shape and tile else None


@rule("ConstantOfShape")
def constant_of_shape(w: Writer, shape: Value, *, value: Any = None) -> Value:
    return w.Expand(
        np.float32(0) if value is None else value.numpy().reshape(()), w.declared_shape or shape
    )


@rule("Split")
def split(
    w: Writer, x: Value, lengths: Value | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Value]:
    start, parts, size = w.constant([0]), [], w.size(x, axis)
    for place, result in enumerate(w.node.outputs):
        if known := static_shape(result, slice(axis, axis + 1 or None)):
            end = start + known[0]
        elif lengths:
            end = start + w.part(lengths, place, place + 1)
        else:
            end = start + (size + (len(w.node.outputs) - 1)) / len(w.node.outputs)
        parts.append(w.Slice(x, start, end, [axis]))
        start = end
    return parts


@rule("SpaceToDepth")
def space_to_depth(w: Writer, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = (w.size(x, axis) for axis in range(4))
    rows, columns = height / blocksize, width / blocksize
    blocks = w.Reshape(x, w.sizes(batch, channels, rows, blocksize, columns, blocksize))
    moved = w.Transpose(blocks, perm=[0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4])
    return w.Reshape(moved, w.sizes(batch, channels * blocksize**2, rows, columns))


@rule("DepthToSpace")
def depth_to_space(w: Writer, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    """In CRD mode, IREE splits the channels as in DCR."""
    batch, depth, rows, columns = (w.size(x, axis) for axis in range(4))
    channels, block = depth / blocksize**2, [blocksize, blocksize]
    split = [*block, channels] if mode == "DCR" else [channels, *block]
    blocks = w.Reshape(x, w.sizes(batch, *split, rows, columns))
    moved = w.Transpose(blocks, perm=[0, 3, 4, 1, 5, 2] if mode == "DCR" else [0, 1, 4, 2, 5, 3])
    return w.Reshape(moved, w.sizes(batch, channels, rows * blocksize, columns * blocksize))


def _by_axis(w: Writer, values: Value, axes: Value | None, rank: int, default: int) -> list[Value]:
    """Return a vector of one element for each axis, from values that are for some of the axes."""
    if not axes:
        axes = w.count_to(w.size(values, 0))
    axes, values = w.Mod(w.cast(axes, INT64), rank), w.cast(values, INT64) - default
    chosen = (w.Where(w.Equal(axes, axis), values, 0) for axis in range(rank))
    return [w.reduce("ReduceSum", each) + default for each in chosen]


def _declared(w: Writer, what: str) -> list[int]:
    if (shape := w.declared_shape) is None:
        raise UnsupportedError(
            f"its {what} are not constants, and its result has no fixed shape",
            "Export the model with constants there",
        )
    return shape


@rule("Slice")
def slice_(
    w: Writer,
    x: Value,
    starts: Value,
    ends: Value,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value | None:
    """IREE takes only constant axes, and constant steps that go forward."""
    if is_fed(axes) or is_fed(steps):
        rank, counts = rank_of(x), _declared(w, "axes or steps")
        strides = _by_axis(w, steps, axes, rank, 1) if steps else [w.constant([1])] * rank
        for axis, start in enumerate(_by_axis(w, starts, axes, rank, 0)):
            x = _stepped(w, x, axis, start, strides[axis], w.constant(counts[axis]))
        return x
    moves = list_of(steps, "steps") if steps else [1]
    if min(moves) > 0:
        return None if axes else w.Slice(x, starts, ends, list(range(size_of(starts, 0))), steps)
    for place, axis in enumerate(list_of(axes, "axes") if axes else range(len(moves))):
        start, end = (w.cast(w.part(each, place, place + 1), INT64) for each in (starts, ends))
        if (step := moves[place]) > 0:
            x = w.Slice(x, start, end, [axis], [step])
        else:
            size = w.size(x, axis)
            span = _place(w, start, size, 0) - _place(w, end, size, -1)
            x = _stepped(w, x, axis, start, step, w.Max((span - 1 - step) / -step, 0))
    return x


def _place(w: Writer, index: Value, size: Value, lowest: int) -> Value:
    return w.clamp(w.Where(w.Less(index, 0), index + size, index), lowest, size - 1)


def _stepped(w: Writer, x: Value, axis: int, start: Value, step: Any, count: Value) -> Value:
    places = _place(w, start, w.size(x, axis), 0) + w.count_to(count) * step
    return w.Gather(x, places, axis=axis)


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
    rank = rank_of(x)
    if w.node.meta.get(NEVER_CROPS) and mode == "constant" and not axes and not is_fed(fill):
        return None if dtype_of(x).is_floating_point() else _fed_pad(w, x, pads, fill, axes, mode)
    if is_fed(pads) or is_fed(axes):
        return _fed_pad(w, x, pads, fill, axes, mode)
    margins = np.zeros((2, rank), np.int64)
    margins[:, list_of(axes, "axes") if axes else slice(None)] = np.reshape(
        list_of(pads, "pads"), (2, -1)
    )
    if margins.min(initial=0) < 0:
        cropped = with_margins(w, x, *margins.clip(max=0).tolist())
        return w.Pad(cropped, margins.clip(min=0).ravel(), fill, mode=mode)
    if mode == "constant":
        is_plain = dtype_of(x).is_floating_point() or (not fill and x.dtype != DataType.BOOL)
        if is_plain and not is_fed(fill):
            return w.Pad(x, margins.ravel(), fill) if axes else None
    for axis, (before, after) in enumerate(margins.T.tolist()):
        if before or after:
            first, last = _margins(w, x, axis, before, after, fill, mode)
            x = w.Concat(*filter(None, (first, x, last)), axis=axis)
    return x


def _margins(
    w: Writer, x: Value, axis: int, before: int, after: int, fill: Value | None, mode: str
) -> Sequence[Value | None]:
    if mode == "constant":
        value = w.reshape(fill) if fill else w.constant(0, x.dtype)
        outer, inner = w.Shape(x, end=axis), w.Shape(x, start=axis + 1)
        return [w.Expand(value, w.sizes(outer, count, inner)) for count in (before, after)]
    size = w.size(x, axis)
    places = w.constant(np.arange(-before, 0)), w.constant(np.arange(after)) + size
    tables = (
        w.Unsqueeze(_folded_back(w, each, size, mode), [0]) for each in places if size_of(each, 0)
    )
    found = [w.Interpolate(x, table, axis=axis) for table in tables]
    return [found[0] if before else None, found[-1] if after else None]


def _folded_back(w: Writer, places: Value, size: Value, mode: str) -> Value:
    """Return the place inside an axis that each place outside it takes its value from."""
    if mode == "wrap":
        return w.Mod(places, size)
    if mode == "reflect":
        turn = w.Mod(w.Abs(places), w.Max(size * 2 - 2, 1), fmod=1)
        return size - 1 - w.Abs(turn - (size - 1))
    return w.clamp(places, 0, size - 1)


def _fed_pad(
    w: Writer, x: Value, pads: Value, fill: Value | None, axes: Value | None, mode: str
) -> Value:
    rank, shape, half = rank_of(x), w.declared_shape, size_of(pads, 0) // 2
    ends = (_by_axis(w, w.part(pads, at, at + half), axes, rank, 0) for at in (0, half))
    if not axes:
        ends = ([w.element(pads, at + axis) for axis in range(rank)] for at in (0, half))
    for axis, (before, after) in enumerate(zip(*ends, strict=True)):
        if array_of(before) == array_of(after) == 0:
            continue
        size = w.size(x, axis)
        count = w.constant(shape[axis]) if shape else before + size + after
        places = w.count_to(count) - before
        first = w.Max(-before, 0)  # Negative margins crop before the rest is padded.
        inside = first + _folded_back(w, places - first, size - first + w.Min(after, 0), mode)
        x = w.Gather(x, inside, axis=axis)
        if mode == "constant":
            value = w.reshape(fill) if fill else w.constant(0, x.dtype)
            x = w.Where(w.along(w.Equal(inside, places), axis, rank), x, value)
    return x
