"""Ops that read and write tensors at computed places."""

from typing import Any

import numpy as np
from onnx_ir import DataType, Shape, Value

from ..writer import INT64, UnsupportedError, Writer, array_of, dtype_of, rank_of, rule, sizes_of


@rule("Scatter")
def old_scatter(w: Writer, *inputs: Value, axis: int = 0) -> Value:
    return w.ScatterElements(*inputs, axis=axis)


@rule("ScatterElements ScatterND")
def scatter_mean(w: Writer, x: Value, *_: Value, reduction: str = "none", **__: Any) -> None:
    """IREE has a mean only for ScatterElements, and rounds that of integers the wrong way."""
    is_known = w.node.op_type == "ScatterElements" and dtype_of(x).is_floating_point()
    if reduction == "mean" and not is_known:
        raise UnsupportedError("a mean is supported only for ScatterElements of floats")


@rule("ScatterElements")
def scatter_extremes(
    w: Writer, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value | None:
    """IREE has these reductions only for ScatterND."""
    if reduction not in ("min", "max"):
        return None
    places = [w.Expand(w.indices(indices, each), w.Shape(indices)) for each in range(rank_of(x))]
    places[axis] = w.cast(indices, INT64)
    coordinates = w.Concat(*(w.Unsqueeze(each, [-1]) for each in places), axis=-1)
    return w.ScatterND(x, coordinates, updates, reduction=reduction)


@rule("OneHot")
def one_hot(w: Writer, x: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    rank = rank_of(x) + 1
    count = w.constant(shape[axis]) if (shape := w.declared_shape) else w.cast(depth, INT64)
    classes = w.along(w.count_to(count), axis, rank)
    chosen = w.Unsqueeze(w.cast(x, INT64), [axis])
    is_hot = w.Or(w.Equal(chosen, classes), w.Equal(chosen, classes - count))
    return w.Where(is_hot, w.at(values, 1), w.at(values, 0))


@rule("Hardmax")
def hardmax(w: Writer, x: Value, *, axis: int = -1) -> Value:
    return w.cast(w.Equal(w.ArgMax(x, axis=axis), w.indices(x, axis)), dtype_of(x))


@rule("Trilu")
def triangle(w: Writer, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    diagonals, first = w.indices(x, -1) - w.indices(x, -2), w.reshape(k) if k else 0
    is_kept = w.GreaterOrEqual(diagonals, first) if upper else w.LessOrEqual(diagonals, first)
    return w.Where(is_kept, x, w.constant(0, x.dtype))


@rule("EyeLike")
def eye_like(w: Writer, x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    return w.cast(w.Equal(w.indices(x, 1) - w.indices(x, 0), k), DataType(dtype or dtype_of(x)))


@rule("ReverseSequence")
def reverse_sequence(
    w: Writer, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    times, ends = w.indices(x, time_axis), w.along(lengths, batch_axis, rank_of(x))
    places = w.Where(w.Less(times, ends), ends - 1 - times, times)
    return w.GatherElements(x, w.Expand(places, w.Shape(x)), axis=time_axis)


def true_places(w: Writer, mask: Value) -> Value:
    """Return the flat indices of the true elements. The others are scattered to a spare place."""
    flat = w.reshape(mask, -1)
    if (known := array_of(flat)) is not None:
        return w.constant(np.flatnonzero(known))
    size, ones = w.size(flat, 0), w.cast(flat, INT64)
    slots = w.Where(flat, w.CumSum(ones, np.int64(0)) - 1, size)
    places = w.ScatterElements(w.full(size + 1, 0, INT64), slots, w.count_to(size))
    result = w.write("Prefix", places, w.reduce("ReduceSum", ones), is_final=True)
    result.type, result.shape = places.type, Shape([None])
    return result


@rule("NonZero")
def non_zero(w: Writer, x: Value) -> Value:
    places, rows = true_places(w, w.cast(x, DataType.BOOL)), list[Value]()
    for axis in reversed(range(1, rank_of(x))):
        rows.insert(0, w.Mod(places, w.size(x, axis), fmod=1))
        places = places / w.size(x, axis)
    return w.Concat(*(w.Unsqueeze(row, [0]) for row in (places, *rows)), axis=0)


@rule("Compress")
def compress(w: Writer, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    source = w.reshape(x, -1) if axis is None else x
    return w.Gather(source, true_places(w, condition), axis=axis or 0)


@rule("MaxUnpool")
def max_unpool(
    w: Writer, x: Value, indices: Value, shape: Value | None = None, **window: Any
) -> Value:
    """The indices count in `shape` if that is given, as in ONNX Runtime and PyTorch."""
    if not shape:
        count = len(window["kernel_shape"])
        pads = np.reshape(window.get("pads", [0] * 2 * count), (2, count)).sum(0)
        sizes = (np.array(sizes_of(x, 2)) - 1) * window.get("strides", 1) + window["kernel_shape"]
        shape = w.sizes(w.Shape(x, end=2), w.constant(sizes - pads))
    elif w.declared_shape:
        shape = w.constant(w.declared_shape)
    zeros = w.full(w.reduce("ReduceProd", shape), 0, dtype_of(x))
    return w.Reshape(w.ScatterElements(zeros, w.reshape(indices, -1), w.reshape(x, -1)), shape)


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
    length, count, rows = w.size(cache, axis), w.size(update, axis), w.indices(cache, axis)
    if starts:
        rows -= w.along(starts, 0, rank)
    if mode == "circular":
        rows = w.Mod(rows, length)
    nearest = w.clamp(rows, 0, count - 1)
    if starts and mode == "linear":
        is_inside = w.Equal(w.clamp(starts, 0, length - count), starts)
        misses = w.reduce("ReduceMax", w.Not(w.And(is_inside, w.LessOrEqual(count, length))))
        update = w.require(w.Not(w.reshape(misses)), "writes outside its cache", update)
    spread = w.GatherElements(update, w.Expand(nearest, w.Shape(cache)), axis=axis)
    return w.Where(w.Equal(nearest, rows), spread, cache)
