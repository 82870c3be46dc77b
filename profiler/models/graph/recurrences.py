"""Recurrent layers in a graph. Importers keep each whole, as a dispatch that has no code yet."""

from collections.abc import Sequence

from ...core.sizes import Size
from ...operations.recurrence import Recurrence
from .ir import Op, Value

_MARK = "recurrence"


def symbol_of(kind: str, direction: str, variant: str) -> str:
    return ".".join([_MARK, kind, direction, variant or "plain"])


def _words(op: Op) -> list[str]:
    return str(op.attributes["entry_points"][0].value[0]).split(".")


def is_recurrence(op: Op) -> bool:
    return op.name == "flow.dispatch" and _words(op)[0] == _MARK


def tensors_of(op: Op) -> list[Value]:
    """Return the operands without their dynamic sizes."""
    return [each for each in op.operands if hasattr(each.type, "rank")]


def recurrence_at(op: Op, shares: Sequence[Size]) -> Recurrence:
    """Return the operation, given the shape of its first operand."""
    _, kind, direction, variant = _words(op)
    tensors = tensors_of(op)
    return Recurrence.sized(
        kind,
        steps=shares[0],
        batch=shares[1],
        hidden=tensors[1].type.shape[2],
        direction=direction,
        variant=variant.replace("plain", ""),
        has_lengths=tensors[-1].type.rank == 1,
    )
