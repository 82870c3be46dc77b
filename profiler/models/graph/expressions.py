"""What an element of a value is computed from, as a function of a place in one iteration space."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...core.sizes import count_of
from ...emitters.epilogue import CONSTANT, FUSABLE, IDENTITIES, REDUCE, Epilogue, Fused, Step
from ...emitters.layouts import Layout
from .graph import Graph, LoopNest, View
from .ir import body_arguments, body_of, element_of, predicate_of, producer, splat_literal
from .scalars import scalar_of

LOAD, SOFTMAX = "load", "linalg.softmax"
_ELEMENTS = ("f64", "f32", "f16", "bf16", "i64", "i32", "i16", "i8", "i4", "i1")


class UnreadableError(Exception):
    """Ops that a matcher does not fully understand. The message says why, if it can."""


@dataclass(frozen=True, eq=False)
class Node:
    """Equal nodes are one object. A reduction is along the last axis of the space."""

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

    def walk(self) -> list["Node"]:
        """Each node once, after its arguments."""
        seen: dict[Node, None] = {}

        def visit(node: Node) -> None:
            if node not in seen:
                for argument in node.arguments:
                    visit(argument)
                seen[node] = None

        visit(self)
        return list(seen)


class Expressions:
    """Ops for which `is_inside` holds are spelled out. Other values are loaded."""

    def __init__(self, graph: Graph, is_inside: Callable[[Any], bool]) -> None:
        self._graph, self._is_inside = graph, is_inside
        self._nodes: dict[object, Node] = {}
        self._of_views: dict[View, Node] = {}
        self.ops: dict[Any, None] = {}
        """Those that have been spelled out."""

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
        if op == "math.fpowi" and arguments[1].number == 2:
            op, arguments = "arith.mulf", [arguments[0]] * 2
        elif op == "math.powf" and arguments[1].number in (2, 3):
            square = self.node("arith.mulf", [arguments[0]] * 2, element)
            is_cube = arguments[1].number == 3
            return self.node("arith.mulf", [square, arguments[0]], element) if is_cube else square
        key = (op, tuple(arguments), element, attribute, view)
        return self._nodes.setdefault(key, Node(*key))

    def load(self, view: View) -> Node:
        """From now on, this view is loaded."""
        self._of_views[view] = self.node(LOAD, (), element_of(view.base), view=view)
        return self._of_views[view]

    def moved(self, node: Node, relayout: Callable[[Layout], Layout]) -> Node:
        """A node that was read in another space."""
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
        is_inside = op is not None and self._is_inside(op)
        if (earlier := graph.step_back(view)) and (is_inside or graph.is_whole(earlier)):
            if is_inside:
                self.ops[op] = None
            return self.of(earlier)
        if is_inside and op.name == SOFTMAX:
            return self._softmax(op, view)
        nest = graph.nest(op) if is_inside and op.name.startswith("linalg.") else None
        if nest is None:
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

    def _softmax(self, op: Any, view: View) -> Node:
        along = self._graph.dense_view(op.result).layout.axes[op.attributes["dimension"].value]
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
        self, op: Any, nest: LoopNest, views: list[View], yielded: Any, own: View
    ) -> Node:
        """The space's last axis has to be what is reduced, and the result the same all along it."""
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

    def scalar(self, op: Any, value: Any, of_operand: Callable[[int], Node]) -> Node:
        """A value in the body of a linalg op."""
        arguments, known = body_arguments(op), dict[Any, Node]()

        def visit(value: Any) -> Node:
            inner = producer(value)
            if value in arguments:
                return of_operand(arguments.index(value))
            if (literal := splat_literal(value)) is not None:
                return self.node(CONSTANT, (), element_of(value), literal)
            if inner is None or inner.parent != op or inner.name not in FUSABLE:
                raise UnreadableError
            if value not in known:
                given = list(map(visit, inner.operands))
                known[value] = self.node(inner.name, given, element_of(value), predicate_of(inner))
            return known[value]

        return visit(value)


def reduction_of(op: Any, yielded: Any, accumulator: int) -> tuple[Any, str]:
    """The term, and the op that combines it with the operand at `accumulator`."""
    combiner, total = producer(yielded), body_arguments(op)[accumulator]
    terms = [each for each in combiner.operands if each != total] if combiner else []
    if len(terms) != 1 or len(combiner.operands) != 2 or combiner.name not in IDENTITIES:
        raise UnreadableError
    return terms[0], combiner.name


def epilogue_from(
    result: Node, main: Node, operands: Mapping[Node, Fused], further: Sequence[Node] = ()
) -> Epilogue:
    """`main` and `operands` are given, and all else that the result needs becomes steps."""
    numbers = {node: number for number, node in enumerate([main, *operands])}
    steps: list[Step] = []

    def number_of(node: Node) -> int:
        if node not in numbers:
            arguments = tuple(map(number_of, node.arguments))
            steps.append(Step(node.op, arguments, node.element, node.attribute))
            numbers[node] = len(operands) + len(steps)
        return numbers[node]

    if number_of(result) and not steps:
        raise UnreadableError
    return Epilogue(tuple(operands.values()), tuple(steps), tuple(numbers[n] for n in further))
