"""The two factors of a sum of products, with what is done to them on the way."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.errors import ProfilerError
from ...core.sizes import highest, largest
from ...emitters.epilogue import CONSTANT
from ...operations.product import type_fields
from ..graph.expressions import LOAD, Expressions, Node, UnreadableError, reduction_of
from ..graph.graph import Graph, View
from ..graph.interpreter import Interpreter
from ..graph.ir import Op, body_of, producer

WIDENINGS = ("arith.extf", "arith.extsi")


def is_sum_of_products(graph: Graph, op: Op) -> bool:
    """Tell whether the op multiplies and accumulates, whatever else its body does."""
    if (
        not op.name.startswith("linalg.")
        or not len(op.regions)
        or len(op.operands) < len(op.results) + 2
    ):
        return False
    names = {inner.name for inner in body_of(op)}
    if not any({f"arith.mul{letter}", f"arith.add{letter}"} <= names for letter in "fi"):
        return False
    return op.name != "linalg.map" and (
        op.name != "linalg.generic" or "reduction" in str(op.attributes["iterator_types"])
    )


def factors_of(
    graph: Graph, op: Op, views: Sequence[View], is_inside: Callable[[Op], bool] = lambda _: False
) -> tuple[Node, Node, str]:
    """Return the factor that comes from the first operand, the other factor, and the op that adds
    their products. `views` are those of the op's inputs."""
    problem = UnreadableError("it does not just multiply numbers and add them")
    if len(op.results) != 1:
        raise problem
    expressions, last = Expressions(graph, is_inside), len(op.operands) - 1
    seen: list[int] = []

    def operand(place: int) -> Node:
        if place == last:
            raise problem
        seen.append(place)
        node = expressions.of(views[place])
        return expressions.load(views[place]) if node.op == CONSTANT and place < 2 else node

    try:
        term, combiner = reduction_of(op, body_of(op)[-1].operands[0], last)
        if not combiner.startswith("arith.add"):
            raise problem
        multiply = producer(term)
        if multiply is None or multiply.name != combiner.replace("add", "mul"):
            raise problem
        left, right = (expressions.scalar(op, each, operand) for each in multiply.operands)
    except UnreadableError:
        raise problem from None
    if sorted(place for place in seen if place < 2) != [0, 1]:
        raise problem
    return (left, right, combiner) if seen.index(0) < seen.index(1) else (right, left, combiner)


def only_widens(graph: Graph, op: Op) -> bool:
    steps = body_of(op)[:-1] if graph.is_elementwise(op) else []
    return len(steps) == 1 and steps[0].name in WIDENINGS


def plain_factor(node: Node) -> Node:
    """Return the load of a factor that is at most widened."""
    while node.op in WIDENINGS:
        node = node.arguments[0]
    if node.op != LOAD:
        raise UnreadableError("it does not just multiply signed numbers and add them")
    return node


def type_fields_of(left: str, right: str, result: str) -> dict[str, Any]:
    try:
        return type_fields(":".join([left, result] if left == right else [left, right, result]))
    except ProfilerError:
        raise UnreadableError(f"there is no recipe for {left} × {right} → {result}") from None


def values_of(graph: Graph, view: View) -> Array | None:
    """Return a constant view's elements, with an axis of size 1 for each broadcast."""
    if not graph.is_constant(view.base):
        return None
    try:
        flat = Interpreter(graph).array(view.base).reshape(-1)
    except NotImplementedError:
        return None
    sizes, strides = (largest(part) for part in zip(*view.layout.flat or [(1, 0)], strict=True))
    shape = [size if stride else 1 for size, stride in zip(sizes, strides, strict=True)]
    steps = [stride * flat.strides[0] for stride in strides]
    return np.lib.stride_tricks.as_strided(flat[highest(view.layout.offset) :], shape, steps)
