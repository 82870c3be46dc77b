"""Scalar expressions: what each element of a value is computed from, in one iteration space."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf

import numpy as np

from ...core.sizes import count_of
from ...emitters.epilogue import CONSTANT, FUSABLE, IDENTITIES, REDUCE, Epilogue, Fused, Step
from ...emitters.layouts import Layout
from .graph import Graph, LoopNest, View
from .ir import (
    Op,
    Value,
    body_arguments,
    body_of,
    element_of,
    integer_attribute,
    predicate_of,
    producer,
    splat_literal,
)
from .scalars import scalar_of

LOAD, SOFTMAX = "load", "linalg.softmax"
SIZE = "size"
"""Such a node is a dynamic size as a float, and its attribute that size's `repr`."""
_ELEMENTS = ("f64", "f32", "f16", "bf16", "i64", "i32", "i16", "i8", "i4", "i1")


class UnreadableError(Exception):
    """Raised for ops that a matcher does not fully understand. The message may say why."""


@dataclass(frozen=True, eq=False)
class Node:
    """A node of an expression. Equal nodes are one object, and a reduction runs along the last axis
    of the iteration space."""

    op: str
    arguments: tuple["Node", ...]
    element: str
    attribute: str = ""
    view: View | None = None

    @property
    def number(self) -> float | None:
        return float(scalar_of(self.attribute, self.element)) if self.op == CONSTANT else None

    @property
    def loaded(self) -> View:
        assert self.view
        return self.view

    def loads(self) -> list["Node"]:
        return [node for node in self.walk() if node.op == LOAD]

    def walk(self) -> list["Node"]:
        """Return each node once, after its arguments."""
        seen: dict[Node, None] = {}

        def visit(node: Node) -> None:
            if node not in seen:
                for argument in node.arguments:
                    visit(argument)
                seen[node] = None

        visit(self)
        return list(seen)


class Expressions:
    """Builds expressions by expanding the ops for which `is_inside` holds. All other values are
    loaded."""

    def __init__(self, graph: Graph, is_inside: Callable[[Op], bool]) -> None:
        self._graph, self._is_inside = graph, is_inside
        self._nodes: dict[object, Node] = {}
        self._of_views: dict[View, Node] = {}
        self.ops: dict[Op, None] = {}
        """The ops that have been expanded so far."""

    def node(
        self,
        op: str,
        arguments: Sequence[Node],
        element: str,
        attribute: str = "",
        view: View | None = None,
    ) -> Node:
        if element not in _ELEMENTS:
            raise UnreadableError
        if (op, element) == ("arith.truncf", "f32") and abs(arguments[0].number or inf) < 1e38:
            return self.constant(float(np.float32(arguments[0].number)), element)
        if op == "math.fpowi" and arguments[1].number == 2:
            op, arguments = "arith.mulf", [arguments[0]] * 2
        elif op == "math.powf" and arguments[1].number in (2, 3):
            square = self.node("arith.mulf", [arguments[0]] * 2, element)
            is_cube = arguments[1].number == 3
            return self.node("arith.mulf", [square, arguments[0]], element) if is_cube else square
        key = (op, tuple(arguments), element, attribute, view)
        return self._nodes.setdefault(key, Node(*key))

    def accumulator(self, element: str) -> Node:
        """Return the node that stands for the operation's own result, before any epilogue."""
        return self.node("accumulator", (), element)

    def constant(self, number: float, element: str) -> Node:
        return self.node(CONSTANT, (), element, f"{number:.9e}")

    def load(self, view: View) -> Node:
        """Load this view from now on, even if its op is inside."""
        self._of_views[view] = self.node(LOAD, (), element_of(view.base), view=view)
        return self._of_views[view]

    def moved(self, node: Node, relayout: Callable[[Layout], Layout]) -> Node:
        """Translate a node that was read in another iteration space."""
        view = node.view and View(node.view.base, relayout(node.view.layout))
        arguments = [self.moved(each, relayout) for each in node.arguments]
        return self.node(node.op, arguments, node.element, node.attribute, view)

    def define(self, view: View, node: Node) -> None:
        self._of_views[view] = node

    def of(self, view: View) -> Node:
        if view not in self._of_views:
            self._of_views[view] = self._expand(view)
        return self._of_views[view]

    def _expand(self, view: View) -> Node:
        graph, element = self._graph, element_of(view.base)
        if (literal := splat_literal(view.base)) is not None:
            return self.node(CONSTANT, (), element, literal)
        op = producer(view.base)
        if op is not None and not self._is_inside(op):
            op = None
        if (earlier := graph.step_back(view)) and (op or graph.is_whole(earlier)):
            if op:
                self.ops[op] = None
            return self.of(earlier)
        if op and op.name == SOFTMAX:
            return self._softmax(op, view)
        nest = graph.nest(op) if op and op.name.startswith("linalg.") else None
        if op is None or nest is None:
            return self.node(LOAD, (), element, view=view)
        self.ops[op] = None
        layouts = [view.layout.through(nest.over_result(i)) for i in range(len(nest.views))]
        views = [View(v.base, own) for v, own in zip(nest.views, layouts, strict=True) if own]
        if len(views) < len(layouts) or not nest.over_result(-1).is_dense:
            raise UnreadableError
        yielded = body_of(op)[-1].operands[view.base.result_number]
        if nest.reduced:
            return self._reduction(op, nest, views, yielded, view)
        return self.scalar(op, yielded, lambda place: self.of(views[place]))

    def _softmax(self, op: Op, view: View) -> Node:
        along = self._graph.dense_view(op.result).layout.axes[integer_attribute(op, "dimension")]
        if view.layout.axes[-1] != along:
            raise UnreadableError
        self.ops[op] = None
        x, element = self.of(View(op.operands[0], view.layout)), element_of(op.result)
        peak = self.node(REDUCE, [x], element, "arith.maximumf")
        powers = self.node("math.exp", [self.node("arith.subf", [x, peak], element)], element)
        return self.node(
            "arith.divf", [powers, self.node(REDUCE, [powers], element, "arith.addf")], element
        )

    def _reduction(
        self, op: Op, nest: LoopNest, views: list[View], yielded: Value, own: View
    ) -> Node:
        """Expand a reduction, which has to run along the last axis of the iteration space."""
        place = len(op.operands) - len(op.results) + own.base.result_number
        term, combiner = reduction_of(op, yielded, place)
        start = self._graph.literal(views[place])
        is_over_row = count_of(nest.sizes[i] for i in nest.reduced) == own.layout.shape[-1]
        if not is_over_row or own.layout.varies_along(-1) or nest.maps[place] != nest.maps[-1]:
            raise UnreadableError
        element = element_of(own.base)
        if start is None or scalar_of(start, element) != IDENTITIES.get(combiner):
            raise UnreadableError

        def along_row(operand: int) -> Node:
            if operand >= len(op.operands) - len(op.results):
                raise UnreadableError
            layout, row = views[operand].layout, nest.views[operand].layout.grouped([nest.reduced])
            return self.of(
                View(op.operands[operand], replace(layout, axes=layout.axes[:-1] + row.axes))
            )

        return self.node(REDUCE, [self.scalar(op, term, along_row)], element, combiner)

    def scalar(self, op: Op, value: Value, of_operand: Callable[[int], Node]) -> Node:
        """Expand a value in the body of a linalg op."""
        arguments, known = body_arguments(op), dict[Value, Node]()

        def visit(value: Value) -> Node:
            inner = producer(value)
            if value in arguments:
                return of_operand(arguments.index(value))
            if (literal := splat_literal(value)) is not None:
                return self.node(CONSTANT, (), element_of(value), literal)
            if inner and inner.name == "arith.sitofp":
                size = self._graph.sizes.integer(inner.operands[0])
                if size is not None and not isinstance(size, int):
                    return self.node(SIZE, (), element_of(value), repr(size))
            if inner is None or inner.parent != op or inner.name not in FUSABLE:
                raise UnreadableError
            if value not in known:
                given = list(map(visit, inner.operands))
                known[value] = self.node(inner.name, given, element_of(value), predicate_of(inner))
            return known[value]

        return visit(value)


def reduction_of(op: Op, yielded: Value, accumulator: int) -> tuple[Value, str]:
    """Return a reduction's term, and the op that combines it with the operand at `accumulator`."""
    combiner, total = producer(yielded), body_arguments(op)[accumulator]
    if combiner is None or combiner.name not in IDENTITIES or len(combiner.operands) != 2:
        raise UnreadableError
    terms = [each for each in combiner.operands if each != total]
    if len(terms) != 1:
        raise UnreadableError
    return terms[0], combiner.name


def epilogue_from(
    result: Node, main: Node, operands: Mapping[Node, Fused], further: Sequence[Node] = ()
) -> Epilogue:
    """Turn an expression into an epilogue that takes `main` and `operands` as its inputs."""
    numbers = {node: number for number, node in enumerate([main, *operands])}
    steps: list[Step] = []

    def number_of(node: Node) -> int:
        if node.op == SIZE:
            raise UnreadableError
        if node not in numbers:
            arguments = tuple(map(number_of, node.arguments))
            steps.append(Step(node.op, arguments, node.element, node.attribute))
            numbers[node] = len(operands) + len(steps)
        return numbers[node]

    if number_of(result) and not steps:
        raise UnreadableError
    return Epilogue(tuple(operands.values()), tuple(steps), tuple(numbers[n] for n in further))
