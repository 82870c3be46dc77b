"""The operations that importers keep whole, each as a dispatch that has no code yet."""

from collections.abc import Sequence

from ...core.sizes import Shape, ranged
from ...operations.base import KINDS
from ...operations.sequential import Sequential
from .ir import Op, Value

_MARK = "kept_whole"


def symbol_of(form: Sequence[str]) -> str:
    """A form is a kind, followed by that kind's own words."""
    return ".".join([_MARK, *form])


def _words(op: Op) -> list[str]:
    return str(op.attributes["entry_points"][0].value[0]).split(".")


def is_kept_whole(op: Op) -> bool:
    return op.name == "flow.dispatch" and _words(op)[0] == _MARK


def tensors_of(op: Op) -> list[Value]:
    """Return the operands without their dynamic sizes."""
    return [each for each in op.operands if hasattr(each.type, "rank")]


def operation_of(form: Sequence[str], shapes: Sequence[Shape]) -> Sequential:
    kind = KINDS[form[0]]
    assert issubclass(kind, Sequential)
    return kind.of_operands(form[0], form[1:], shapes)


def operation_at(op: Op, shapes: Sequence[Shape]) -> Sequential:
    return operation_of(_words(op)[1:], shapes)


def any_shape(name: str, sizes: Sequence[int | None]) -> Shape:
    """Give each dynamic size a variable, for code that makes no use of its range."""
    return tuple(ranged(f"{name}_{n}", 1, 2) if s is None else s for n, s in enumerate(sizes))
