"""Finding the ops between attention's products that have kernels of their own on a CPU.

IREE's softmax and its transposes of heads take a tenth of a small transformer's time once the
products are tuned, and cannot fuse with the loop recipes on either side of them.
"""

from collections.abc import Container, Iterator
from functools import partial
from typing import Any

from ..core.target import Target
from ..emitters.builder import Tensor
from ..emitters.loops import rows
from ..emitters.recipes import emit_on_one_value
from .bindings import element_of, name_of_producer, ops_of_functions, producer, static_shape
from .indexing import RESHAPES, Access, accesses, body_of, is_zero, source_of
from .rewrite import Replacement

_SHORTEST_ROW = 16


def row_replacements(module: Any, opaque: Container[Any], target: Target) -> Iterator[Replacement]:
    """`opaque` has the values that loop recipes are going to produce."""
    for op in ops_of_functions(module):
        if not op.name.startswith("linalg.") or len(op.results) != 1:
            continue
        shape = static_shape(op.result)
        if element_of(op.result) != "f32" or not shape or shape[-1] < _SHORTEST_ROW:
            continue
        if op.name == "linalg.transpose":
            source, order = op.operands[0], tuple(op.attributes["permutation"])
            if order[-1] != len(order) - 1 or not any(v in opaque for v in _reshapes_of(source)):
                continue
            name, kernel = (
                f"transpose{''.join(map(str, order))}",
                partial(rows.transpose, order=order),
            )
        elif (source := _softmax_input(op)) is not None:
            name, kernel = "softmax", partial(rows.softmax)
        else:
            continue
        tensor = Tensor("%source", static_shape(source) or (), "f32")
        symbol = f"{name}_{'x'.join(map(str, tensor.shape))}_f32"
        if name == "softmax" and tensor.shape != shape:
            symbol += f"_to_{'x'.join(map(str, shape))}"
        yield Replacement(emit_on_one_value(symbol, target, kernel, tensor, shape), [source], op)


def _reshapes_of(value: Any) -> list[Any]:
    """The value, and those that it is a reshape of."""
    values = [value]
    while name_of_producer(values[-1]) in RESHAPES:
        values.append(producer(values[-1]).operands[0])
    return values


def _applied(value: Any, name: str, length: int) -> list[Access] | None:
    """The operands, in order, if the value is just that scalar op over rows of `length`."""
    op = producer(_reshapes_of(value)[-1])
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
    powers = _reshapes_of(quotient[0].value)[-1]
    if not total or not is_zero(total[1].value) or _reshapes_of(total[0].value)[-1] != powers:
        return None
    if total[1].order != total[0].order[:-1]:
        return None
    exponent = _applied(powers, "math.exp", shape[-1])
    difference = exponent and _applied(exponent[0].value, "arith.subf", shape[-1])
    if not difference or difference[0].order[-1] in source_of(difference[1]).order:
        return None
    return difference[0].value
