"""What the kinds have in common that are loops of dependent steps."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from ..core.sizes import Shape
from .base import Operation


@dataclass(frozen=True)
class Sequential(Operation):
    """No matcher could find such an operation in its loops, so importers keep it whole."""

    @classmethod
    @abstractmethod
    def of_operands(cls, kind: str, form: Sequence[str], shapes: Sequence[Shape]) -> Self:
        """`form` has a word for each thing that the operands' shapes do not say."""
