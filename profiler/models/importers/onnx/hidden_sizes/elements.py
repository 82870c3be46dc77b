"""The elements of small tensors that hold sizes. An array has polynomials, or None for unknowns."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from .....core.arrays import Array
from .....core.sizes import Size, floor_divided, highest, is_at_most, lowest, quotient

LARGEST = 64
_WHOLE = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)


def numbers_of(array: Array | None) -> list[int] | None:
    """Return the elements if none is dynamic or unknown."""
    found = [] if array is None else array.ravel().tolist()
    return found if array is not None and all(isinstance(n, int) for n in found) else None


def is_less(left: Size, right: Size) -> bool | None:
    return True if is_at_most(left + 1, right) else False if is_at_most(right, left) else None


def least(left: Size, right: Size) -> Size | None:
    return left if is_at_most(left, right) else right if is_at_most(right, left) else None


def greatest(left: Size, right: Size) -> Size | None:
    return right if is_at_most(left, right) else left if is_at_most(right, left) else None


def _is_equal(left: Size, right: Size) -> bool | None:
    return (
        True if left == right else False if is_less(left, right) or is_less(right, left) else None
    )


def _divided(dividend: Size, divisor: Size) -> Size | None:
    if not isinstance(divisor, int):
        return quotient(dividend, divisor)
    return floor_divided(dividend, divisor) if divisor > 0 and lowest(dividend) >= 0 else None


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": _divided,
    "Min": least,
    "Max": greatest,
    "Equal": _is_equal,
    "Less": is_less,
    "Greater": lambda left, right: is_less(right, left),
    "Where": lambda condition, left, right: left if condition else right,
}


def elements_after(node: ir.Node, given: Sequence[Array | None]) -> Array | None:
    """Return the elements of a node's result, from those of its inputs."""
    op, dtype = node.op_type, node.outputs[0].dtype
    arrays = [array for array in given if array is not None]
    if not arrays or len(arrays) < len(given):
        return None
    if op == "Cast":
        return _cast(arrays[0], dtype)
    if dtype not in _WHOLE or node.inputs[0] is None or node.inputs[0].dtype not in _WHOLE:
        return None
    try:
        if op in _ELEMENTWISE:
            if op in ("Min", "Max") and len(arrays) != 2:
                return None
            compute = _ELEMENTWISE[op]
            each = np.frompyfunc(lambda *x: None if None in x else compute(*x), len(arrays), 1)
            return _cast(np.array(each(*arrays), object), dtype)
        moved = _moved(node, arrays)
    except (ValueError, IndexError):  # A later stage says what is wrong with the node.
        return None
    return None if moved is None else np.array(moved, object)


def _cast(array: Array, dtype: ir.DataType | None) -> Array | None:
    """Keep the numbers that the type holds exactly."""
    most = {ir.DataType.INT64: 2**63 - 1, ir.DataType.INT32: 2**31 - 1, ir.DataType.BOOL: 1}
    if dtype not in (*most, ir.DataType.FLOAT):
        return None

    def kept(size: Size | None) -> Size | None:
        if size is None or (not isinstance(size, int) and dtype != ir.DataType.BOOL):
            return size
        top = most.get(dtype, 2**24)
        return size if (-top if top > 1 else 0) <= lowest(size) <= highest(size) <= top else None

    return np.array(np.frompyfunc(kept, 1, 1)(array), object)


def _moved(node: ir.Node, arrays: list[Array]) -> Any:
    x, axis = arrays[0], node.attributes.get_int("axis", 0)
    if node.op_type == "Concat":
        return np.concatenate(arrays, axis)
    lists = [each for each in map(numbers_of, arrays[1:]) if each is not None]
    match node.op_type, lists if len(lists) == len(arrays) - 1 else None:
        case "Identity", _:
            return x
        case "Gather", [places]:
            return np.take(x, np.array(places, int).reshape(arrays[1].shape), axis)
        case "Unsqueeze", [axes]:
            return np.expand_dims(x, axes)
        case "Squeeze", []:
            return np.squeeze(x)
        case "Squeeze", [axes]:
            return np.squeeze(x, tuple(axes))
        case "Reshape", [shape] if 0 not in shape:
            return x.reshape(shape)
        case "Transpose", _:
            return x.transpose(node.attributes.get_ints("perm"))
        case "Slice", [starts, ends, *more]:
            axes, steps = [*more, *[list(range(len(starts))), [1] * len(starts)][len(more) :]]
            window = [slice(None)] * x.ndim
            for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
                window[axis] = slice(*bounds)
            return x[tuple(window)]
    return None
