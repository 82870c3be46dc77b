"""What a matcher offers: readings of an op, and the matches that they find."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass

from ...emitters.epilogue import Epilogue, Fused
from ...emitters.layouts import Layout
from ...operations.base import Operation
from ..graph.expressions import Node, UnreadableError, epilogue_from
from ..graph.graph import Graph, View
from ..graph.ir import Op, Value

BATCH, ROWS, COLUMNS = range(3)
"""A frame maps an operation's [batch, row, column] indices to the elements of a model's value.
These are its axes."""


@dataclass(frozen=True)
class Match:
    """A part of a model, seen as one of our operations."""

    operation: Operation
    """The operation's dynamic sizes are polynomials in the model's dynamic dimensions."""
    epilogue: Epilogue
    operands: tuple[View, ...]
    """Each view has its elements in the order of the operation's own operand. Any after those of
    the epilogue are images whose channels follow the first's, as a concatenation has them."""
    result: Value
    result_layout: Layout
    """Where the elements of `result` lie in the operation's result."""
    ops: frozenset[Op]
    in_place: frozenset[int] = frozenset()
    """The operands that a recipe may read where they lie."""
    strided: frozenset[int] = frozenset()
    """A recipe may read these where they lie, if they are contiguous along their last axis."""
    is_as_written: bool = True
    """False if the match looks through ops that prepare the operands."""
    feeds_step_function: bool = False
    """True if a recipe that rounds differently from the model could flip a later result."""
    further_results: tuple[Value, ...] = ()
    """Further results are dense, and are used only after `result` has been computed."""


@dataclass(frozen=True)
class Reading:
    """One way to read an op, with the ops around it, as an operation."""

    name: str
    cost: float
    """The time that the ops are expected to take when read this way, where their plainest reading
    takes 1. Of the readings that have a config, the cheapest is taken."""
    starts_at: Callable[[Graph, Op], bool]
    """A quick test of whether a match may begin at the op."""
    matches: Callable[[Graph, Op, Container[Op]], Iterator[Match]]
    """Yields the matches that begin at the op and avoid the ops that are taken, the best first.
    It may raise `UnreadableError`."""


def layout_of_value(frame: Layout, own: Layout | None = None) -> Layout:
    """Return where a model's value lies in an operation's result. `own` is the layout of the
    frame's axes in that result, if it is not dense."""
    layout = frame.inverse().through(own or Layout.dense(frame.shape))
    if layout is None:
        raise UnreadableError("its result cannot be laid out")
    return layout


def epilogue_with_operands(
    result: Node, main: Node, further: Sequence[Node] = ()
) -> tuple[Epilogue, tuple[View, ...]]:
    """Return the epilogue that computes `result` from `main`, and views of its other operands.
    Each of those has to run along the whole of a frame's axis, or not along it at all.
    A small one, which the rows share, may repeat its elements."""
    fused, views = {}, []
    for node in result.loads():
        if node is not main:
            layout = node.loaded.layout
            axes = [axis for axis in range(3) if layout.varies_along(axis)]
            own = layout.grouped([axis] for axis in axes)
            if own.is_broadcast and ROWS in axes:
                raise UnreadableError
            fused[node] = Fused("".join("bmn"[axis] for axis in axes), node.element)
            views.append(View(node.loaded.base, own))
    return epilogue_from(result, main, fused, further), tuple(views)
