"""A part of a model, seen as one of our operations."""

from dataclasses import dataclass
from typing import Any

from ...emitters.epilogue import Epilogue, Fused
from ...emitters.layouts import Layout
from ...operations.base import Operation
from ..graph.expressions import LOAD, Node, UnreadableError
from ..graph.graph import View

BATCH, ROWS, COLUMNS = range(3)
"""The axes of a frame: the layout by which an operation's result lies in a model's value."""


@dataclass(frozen=True)
class Match:
    operation: Operation
    """Its ranges are polynomials in the model's dynamic dimensions."""
    epilogue: Epilogue
    operands: tuple[View, ...]
    """Each has its elements in the order of the operation's own operand."""
    result: Any
    result_layout: Layout
    """Of `result`, in the operation's result."""
    ops: frozenset[Any]
    in_place: frozenset[int] = frozenset()
    """The operands that a recipe may read where they lie."""
    is_as_written: bool = True
    """If not, it looks through ops that prepare the operands."""
    feeds_step_function: bool = False
    """If so, a recipe that rounds otherwise than the model does could flip a result."""

    further_results: tuple[Any, ...] = ()
    """Dense, and used only after `result` is there."""


def layout_of_value(frame: Layout, own: Layout | None = None) -> Layout:
    """`own` is how the frame's axes lie in the operation's result, if that is not dense."""
    layout = frame.inverse().through(own or Layout.dense(frame.shape))
    if layout is None:
        raise UnreadableError("its result cannot be laid out")
    return layout


def fused_operands(
    result: Node, main: Node, letters: str = "bmn"
) -> dict[Node, tuple[Fused, View]]:
    """The other loads. Each has to run along the whole of an axis, or not at all."""
    found = {}
    for node in result.walk():
        if node.op == LOAD and node is not main:
            layout = node.loaded.layout
            axes = [axis for axis in range(3) if layout.varies_along(axis)]
            own = layout.grouped([axis] for axis in axes)
            if own.is_broadcast:
                raise UnreadableError
            dims = "".join(letters[axis] for axis in axes)
            found[node] = Fused(dims, node.element), View(node.loaded.base, own)
    return found
