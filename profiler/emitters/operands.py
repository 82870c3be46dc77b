"""What a recipe is given, and what it is."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ..core.config import Dispatch
from ..core.target import Target
from .builder import Function, Tensor
from .tail import Tail, after


@dataclass(frozen=True)
class Operands:
    lhs: Tensor
    rhs: Tensor
    tail: Tail = field(default_factory=Tail)
    fused: tuple[Tensor, ...] = ()
    """The tail's operands."""


Recipe = Callable[[Function, Dispatch, Target, Operands], Tensor]
"""From the values of the operands to the value of the result."""
Product = Callable[[Function, Dispatch, Target, Tensor, Tensor], Tensor]


def then_tail(product: Product) -> Recipe:
    """A recipe that leaves it to IREE to fuse the tail."""

    def recipe(function: Function, dispatch: Dispatch, target: Target, given: Operands) -> Tensor:
        result = product(function, dispatch, target, given.lhs, given.rhs)
        return after(function, dispatch.operation, result, given.tail, given.fused)

    return recipe
