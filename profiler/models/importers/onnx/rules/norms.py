"""Norms, in the forms that IREE gets wrong or refuses."""

from collections.abc import Sequence
from functools import reduce

from onnx_ir import DataType, Value

from ..writer import FLOAT, Writer, dtype_of, rank_of, rule, static_shape


def _standardized(w: Writer, x: Value, axes: Sequence[int], epsilon: float) -> list[Value]:
    """Return `x` with a mean of 0 and a variance of 1, and the mean and variance that it had."""
    mean = w.reduce("ReduceMean", x, axes)
    variance = w.reduce("ReduceMean", (x - mean) * (x - mean), axes)
    return [(x - mean) / w.Sqrt(variance + epsilon), mean, variance]


@rule("LayerNormalization")
def layer_norm(
    w: Writer,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value] | None:
    """IREE needs the normalised axes to be static, and the scale to have just their shape."""
    shape = static_shape(x, slice(axis, None))
    is_plain = x.dtype == stash_type == FLOAT and len(w.node.outputs) == 1
    if is_plain and shape and all(static_shape(each) == shape for each in (scale, bias or scale)):
        return None
    result, mean, variance = _standardized(w, x, range(rank_of(x))[axis:], epsilon)
    statistics = (
        w.cast(each, DataType(stash_type)) for each in (mean, 1 / w.Sqrt(variance + epsilon))
    )
    return [result * scale + bias if bias else result * scale, *statistics]


@rule("BatchNormalization")
def batch_norm(
    w: Writer,
    x: Value,
    *parameters: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Value] | None:
    if not training_mode:
        return None
    rank, (scale, bias, *running) = rank_of(x), parameters
    result, *statistics = _standardized(w, x, [0, *range(2, rank)], epsilon)
    pairs = zip(running, statistics, strict=True)
    updated = [old * momentum + w.reshape(new, -1) * (1 - momentum) for old, new in pairs]
    return [result * w.along(scale, 1, rank) + w.along(bias, 1, rank), *updated]


@rule("InstanceNormalization")
def instance_norm(
    w: Writer, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value | None:
    """IREE counts a dynamic size of the image as -1."""
    if static_shape(x, slice(1, None)):
        return None
    rank = rank_of(x)
    result = _standardized(w, x, range(2, rank), epsilon)[0]
    return result * w.along(scale, 1, rank) + w.along(bias, 1, rank)


@rule("LpNormalization")
def lp_normalization(w: Writer, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    """IREE gives NaNs for a vector of zeros."""
    norms = w.reduce(f"ReduceL{p}", x, [axis])
    return x / w.Where(w.Equal(norms, 0), 1, norms)


@rule("LRN")
def local_response_norm(
    w: Writer, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Value:
    image = [0] * (rank_of(x) - 2)
    squares = w.pad(x * x, [(size - 1) // 2, *image], [size // 2, *image])
    terms = (w.crop(squares, [n, *image], [size - 1 - n, *image]) for n in range(size))
    return x / w.Pow(reduce(w.Add, terms) * (alpha / size) + bias, beta)


@rule("LogSoftmax")
def log_softmax(w: Writer, x: Value, *, axis: int = -1) -> Value:
    """The largest term is left out of the sum, since a 1 would round the others away."""
    shifted = x - w.reduce("ReduceMax", x, [axis])
    is_largest = w.Equal(shifted, 0)
    others = w.reduce("ReduceSum", w.Where(is_largest, 0, w.Exp(shifted)), [axis])
    ties = w.reduce("ReduceSum", w.cast(is_largest, dtype_of(x)), [axis]) - 1
    return shifted - w.Log1p(others + ties)
