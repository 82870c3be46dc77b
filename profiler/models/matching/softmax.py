"""Softmax along the last dimension, as one op or spelled out."""

from math import prod
from typing import Any

from ...operations.base import Operation
from ...operations.softmax import Softmax
from ..bindings import element_of, name_of_producer, producer, static_shape
from ..indexing import RESHAPES, Access, accesses, body_of, is_zero, source_of

SHORTEST_ROW = 16


def match_softmax(op: Any) -> tuple[Operation, Any] | None:
    """The operation that the op ends, and its input."""
    shape = static_shape(op.result)
    if element_of(op.result) != "f32" or not shape or shape[-1] < SHORTEST_ROW or 0 in shape:
        return None
    source = _softmax_input(op)
    return None if source is None else (Softmax("softmax", prod(shape[:-1]), shape[-1]), source)


def reshapes_of(value: Any) -> list[Any]:
    """The value, and those that it is a reshape of."""
    values = [value]
    while name_of_producer(values[-1]) in RESHAPES:
        values.append(producer(values[-1]).operands[0])
    return values


def _applied(value: Any, name: str, length: int) -> list[Access] | None:
    """The operands, in order, if the value is just that scalar op over rows of `length`."""
    op = producer(reshapes_of(value)[-1])
    found = op and op.name == "linalg.generic" and len(op.results) == 1 and accesses(op)
    if not found or [inner.name for inner in body_of(op)] != [name, "linalg.yield"]:
        return None
    step, end = body_of(op)
    scalars = list(op.regions[0].blocks[0].arguments)
    if end.operands[0] != step.result or not all(each in scalars for each in step.operands):
        return None
    operands = [found[scalars.index(each)] for each in step.operands]
    if name == "arith.addf":
        operands.sort(key=lambda access: -len(access.order))
    first, out = operands[0], found[-1]
    rows_of_first = first.order[:-1] if name == "arith.addf" else first.order
    is_plain = out.order == rows_of_first and (static_shape(first.value) or (0,))[-1] == length
    return operands if is_plain else None


def _softmax_input(op: Any) -> Any:
    """x, if the op gives exp(x - r) over its sums. Whatever r is for a row, that is softmax(x)."""
    shape = static_shape(op.result) or ()
    if op.name == "linalg.softmax":
        return op.operands[0] if op.attributes["dimension"].value == len(shape) - 1 else None
    quotient = _applied(op.result, "arith.divf", shape[-1])
    if not quotient or source_of(quotient[1]).order != quotient[0].order[:-1]:
        return None
    total = _applied(source_of(quotient[1]).value, "arith.addf", shape[-1])
    powers = reshapes_of(quotient[0].value)[-1]
    if not total or not is_zero(total[1].value) or reshapes_of(total[0].value)[-1] != powers:
        return None
    if total[1].order != total[0].order[:-1]:
        return None
    exponent = _applied(powers, "math.exp", shape[-1])
    difference = exponent and _applied(exponent[0].value, "arith.subf", shape[-1])
    if not difference or difference[0].order[-1] in source_of(difference[1]).order:
        return None
    return difference[0].value
