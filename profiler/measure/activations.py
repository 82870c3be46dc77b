"""What numpy gives for the steps that are fused after an operation."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..core.operation import Operation
from ..core.tails import OPERAND_DIMS
from .arrays import Array


def _sigmoid(x: Array) -> Array:
    logistic: Array = (1 + np.tanh(x / 2)) / 2
    return logistic


_FORMS: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("bias", "add"), np.add),
    **dict.fromkeys(("scale", "mul"), np.multiply),
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, [float])(x / math.sqrt(2))) / 2,
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
}


def apply_tail(operation: Operation, value: Array, fused: Sequence[Array]) -> Array:
    unused = iter(fused)
    for step in operation.tail:
        operands = []
        if dims := OPERAND_DIMS.get(step):
            sizes = zip(operation.result_shape, operation.result_dims, strict=True)
            shape = [size if dim in dims else 1 for size, dim in sizes]
            operands.append(next(unused).astype(value.dtype).reshape(shape))
        value = _FORMS[step](value, *operands)
    return value
