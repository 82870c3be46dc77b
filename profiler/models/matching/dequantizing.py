"""Reading a value as 8-bit integers, less a zero point, times a scale."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ...core.arrays import NUMPY_TYPES, Array
from ...operations.block_matmul import byte_type
from ..graph.expressions import LOAD, Node, UnreadableError
from ..graph.graph import Graph, View
from ..graph.ir import Op, body_of, element_of, producer
from .factors import values_of

_SIGNED, _UNSIGNED = ("arith.extsi", "arith.sitofp"), ("arith.extui", "arith.uitofp")
_CASTS = ("arith.extf", *_SIGNED, *_UNSIGNED)
_SUBTRACTIONS = ("arith.subf", "arith.subi")
_QUANTIZED_TYPES = ("i8", "i4")


@dataclass(frozen=True)
class Quantized:
    """Stored integers that stand for `(values - zero) * scale`."""

    values: View
    element: str
    """The integers' type, with the sign that their first cast gives them."""
    zero: Node | None = None
    scale: Node | None = None

    def zero_as(self, graph: Graph, types: Sequence[str]) -> tuple[float | View, str]:
        """Return the zero point as a number or a view, and the first of `types` that holds it."""
        number = self.zero.number if self.zero else 0
        load = None if self.zero is None or number is not None else _uncast(self.zero)
        if load and load.element in _QUANTIZED_TYPES and (own := _cast_load(self.zero)):
            if byte_type(own.element) not in types:
                raise UnreadableError("its zero point has another sign than its values")
            return load.loaded, byte_type(own.element)
        values: Array | None = np.array(number)
        if load:
            is_plain = load is self.zero and load.op == LOAD
            values = values_of(graph, load.loaded) if is_plain else None
        for element in types:
            if values is not None and np.array_equal(values.astype(NUMPY_TYPES[element]), values):
                is_same = load is None or values.min() == values.max()
                return float(values.flat[0]) if is_same or not load else load.loaded, element
        raise UnreadableError("its zero point is not of the type of its values")


def only_dequantizes(graph: Graph, op: Op) -> bool:
    """Tell whether the op is a step from stored integers to the numbers that they stand for."""
    if not graph.is_elementwise(op) or element_of(op.result) in _QUANTIZED_TYPES:
        return False
    steps = {inner.name for inner in body_of(op)[:-1]}
    if not steps or not steps <= {*_CASTS, *_SUBTRACTIONS, "arith.mulf"}:
        return False
    nest = graph.nest(op)
    assert nest
    inputs = list(op.operands)[:-1]
    views = [View(value, nest.over_result(place)) for place, value in enumerate(inputs)]
    bases = [graph.origins(view)[-1].base for view in views]
    whole = [base for base in bases if graph.count(base) == graph.count(op.result)]
    if not whole or (len(whole) > 1 and graph.count(op.result) != 1):
        return False
    earlier = producer(whole[0])
    return element_of(whole[0]) in _QUANTIZED_TYPES or bool(
        earlier and only_dequantizes(graph, earlier)
    )


def through_dequantizing(graph: Graph) -> Callable[[Op], bool]:
    """Return a test that makes `Expressions` expand the ops that dequantise."""
    return cache(lambda op: only_dequantizes(graph, op))


def quantized_in(node: Node) -> Quantized | None:
    while node.op == "arith.extf":
        node = node.arguments[0]
    if node.op != "arith.mulf":
        return _centred(node)
    readings = (
        (_centred(values), scale) for values, scale in (node.arguments, node.arguments[::-1])
    )
    return next((replace(own, scale=scale) for own, scale in readings if own), None)


def _centred(node: Node) -> Quantized | None:
    if plain := _cast_load(node):
        return plain
    while node.op in ("arith.extf", *_SIGNED):
        node = node.arguments[0]
    plain = _cast_load(node.arguments[0]) if node.op in _SUBTRACTIONS else None
    return plain and replace(plain, zero=node.arguments[1])


def _uncast(node: Node) -> Node:
    while node.op in _CASTS:
        node = node.arguments[0]
    return node


def _cast_load(node: Node | None) -> Quantized | None:
    """Read stored integers that are only widened. The first cast says what their sign is."""
    casts = []
    while node and node.op in _CASTS:
        casts.append(node.op)
        node = node.arguments[0]
    if not node or not casts or node.op != LOAD or node.element not in _QUANTIZED_TYPES:
        return None
    if casts[-1] in _UNSIGNED:
        return Quantized(node.loaded, f"u{node.element}")
    return None if set(casts) & set(_UNSIGNED) else Quantized(node.loaded, node.element)
