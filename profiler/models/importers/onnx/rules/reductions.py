"""Reductions and running totals."""

from collections.abc import Callable, Sequence
from itertools import combinations
from math import inf
from typing import Any

import numpy as np
from onnx_ir import DataType, Value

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
    sizes_of,
    static_shape,
)
from .control import flipped
from .empty import is_empty

_PLAIN = "ReduceSum ReduceProd ReduceMin ReduceMax ReduceMean"


@rule(f"{_PLAIN} ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp")
def reduction(
    w: Writer,
    x: Value,
    given: Value | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    rank = rank_of(x)
    if given and not is_empty(given):
        if array_of(given) is None:
            return _over_fed_axes(w, x, given, keepdims)
        axes = list_of(given, "axes")
    elif not axes and not noop_with_empty_axes:
        axes = range(rank)
    return _reduced(w, w.node.op_type, x, sorted({axis % rank for axis in axes}), keepdims)


def _reduced(w: Writer, op: str, x: Value, axes: Sequence[int], keepdims: int) -> Value:
    dtype = dtype_of(x)

    def total(terms: Value) -> Value:
        return w.reduce("ReduceSum", terms, axes, keepdims) if axes else terms

    if op in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp") and dtype.is_integer():
        return w.cast(_reduced(w, op, w.cast(x, DataType.DOUBLE), axes, keepdims), dtype)
    match op:
        case "ReduceL1":
            return total(w.Abs(x))
        case "ReduceSumSquare":
            return total(x * x)
        case "ReduceL2":
            return w.Sqrt(total(x * x))
        case "ReduceLogSum":
            return w.Log(total(x))
        case "ReduceLogSumExp" if axes:
            peak = w.reduce("ReduceMax", x, axes)
            peak = w.Where(w.IsInf(peak), 0, peak)
            return w.Log(total(w.Exp(x - peak))) + (peak if keepdims else w.Squeeze(peak, axes))
        case "ReduceMean" if axes and dtype.is_integer():
            return total(x) / w.cast(
                w.reduce("ReduceProd", w.Gather(w.Shape(x), axes), [0], 0), dtype
            )
    if not axes:
        return x
    if is_empty(x):
        low, high = (dtype.min, dtype.max) if dtype.is_integer() else (-inf, inf)
        low = 0 if dtype == DataType.BOOL else low
        identity = {"ReduceMax": low, "ReduceMin": high, "ReduceProd": 1}.get(op, 0)
        return w.full(_shape_after(sizes_of(x), axes, keepdims), identity, dtype)
    return w.reduce(op, x, axes, keepdims, is_final=True)


def _shape_after(shape: Sequence[int], axes: Sequence[int], keepdims: int) -> list[int]:
    return [1 if a in axes else size for a, size in enumerate(shape) if keepdims or a not in axes]


def _over_fed_axes(w: Writer, x: Value, given: Value, keepdims: int) -> Value:
    """Reduce over each set of axes that gives the declared shape, and select by the fed ones."""
    shape = static_shape(x) or []
    choices = combinations(range(len(shape)), size_of(given, 0))
    fitting = [each for each in choices if _shape_after(shape, each, keepdims) == w.declared_shape]
    if not fitting:
        raise UnsupportedError(
            "its axes are not constants, and its shapes are not fixed",
            "Export the model with constant axes",
        )
    return _selected(
        w, given, len(shape), fitting, lambda a: _reduced(w, w.node.op_type, x, a, keepdims)
    )


def _selected(
    w: Writer,
    given: Value,
    rank: int,
    choices: Sequence[Sequence[int]],
    compute: Callable[[Sequence[int]], Value],
) -> Value:
    """Return the result for the choice of axes that `given` holds, in any order."""
    bits = w.Gather(2 ** np.arange(rank), w.reshape(w.cast(given, INT64), -1))
    result = compute(choices[0])
    for axes in choices[1:]:
        is_chosen = w.Equal(w.reduce("ReduceSum", bits, [0], 0), sum(2**axis for axis in axes))
        result = w.Where(is_chosen, compute(axes), result)
    return result


@rule("CumSum CumProd")
def running_total(
    w: Writer, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0
) -> Value:
    """IREE makes an exclusive sum by subtracting, which loses small terms."""
    rank, is_sum = rank_of(x), w.node.op_type == "CumSum"

    def along(axes: Sequence[int]) -> Value:
        def ordered(y: Value) -> Value:
            return flipped(w, y, axes[0]) if reverse else y

        def delayed(y: Value, count: int) -> Value:
            margins = np.zeros((2, rank), np.int64)
            margins[0, axes] = count
            padded = w.Pad(y, margins.ravel(), 0 if is_sum else 1)
            return w.Slice(padded, [0], w.size(y, axes[0]), axes)

        terms = delayed(ordered(x), 1) if exclusive else ordered(x)
        if is_sum:
            return ordered(w.CumSum(terms, np.int64(axes[0]), is_final=True))
        for level in range((size_of(x, axes[0]) - 1).bit_length()):
            terms *= delayed(terms, 2**level)
        return ordered(terms)

    known = array_of(axis)
    choices = range(rank) if known is None else [known.item() % rank]
    return _selected(w, axis, rank, [[each] for each in choices], along)


@rule("ArgMin ArgMax")
def last_extreme(
    w: Writer, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value | None:
    """IREE miscounts from the end of a dynamic axis."""
    if not select_last_index:
        return None
    from_the_end = w.write(w.node.op_type, flipped(w, x, axis), axis=axis, keepdims=keepdims)
    return w.reshape(w.size(x, axis)) - 1 - from_the_end


@rule("TopK")
def fed_top_k(w: Writer, x: Value, k: Value, *, axis: int = -1, **_: Any) -> Sequence[Value] | None:
    return (
        w.again(x, [w.declared_shape[axis]]) if array_of(k) is None and w.declared_shape else None
    )


@rule("Range")
def fed_range(w: Writer, start: Value, limit: Value, step: Value, **_: Any) -> Value | None:
    if (shape := w.declared_shape) is None or (
        array_of(start) is not None and array_of(step) is not None and array_of(limit) is not None
    ):
        return None
    return start + w.cast(w.constant(np.arange(shape[0])), dtype_of(start)) * step
