"""Permuting a tensor's dimensions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar, Self

import numpy as np

from ..core.arrays import Array
from ..core.errors import ProfilerError, unknown
from ..core.sizes import crossed
from ..emitters import linalg
from ..emitters.builder import Function, Tensor
from ..emitters.epilogue import Operands
from .base import SHAPE_PATTERN, Operand, Operation, parse_shape
from .cases import Case


@dataclass(frozen=True)
class Transpose(Operation):
    shape: tuple[int, ...]
    order: tuple[int, ...]
    """The source's dimension that each of the result's is."""
    element: str = "f32"

    kinds = ("transpose",)
    example = "transpose_2x77x12x32_0213_f32: the shape, the new order of its axes, and the type"
    suite_keys: ClassVar = {"shape": None, "order": None, "dtype": "f32"}

    def __post_init__(self) -> None:
        axes = list(range(len(self.shape)))
        if sorted(self.order) != axes or list(self.order) == axes:
            raise ProfilerError("a transpose's order must name each axis once, and move one.")
        if self.element != "f32":
            raise unknown("type for transpose", self.element, ["f32"])
        super().__post_init__()

    @classmethod
    def from_name(cls, kind: str, rest: str) -> Self | None:
        match = re.fullmatch(rf"({SHAPE_PATTERN})_(\d{{2,10}})_(\w+)", rest, re.ASCII)
        if not match:
            return None
        return cls(kind, parse_shape(match[1]), tuple(map(int, match[2])), match[3])

    @property
    def name(self) -> str:
        return f"transpose_{crossed(self.shape)}_{''.join(map(str, self.order))}_{self.element}"

    @property
    def inputs(self) -> list[Operand]:
        return [Operand("source", self.shape, self.element)]

    @property
    def outputs(self) -> list[Operand]:
        return [Operand("result", tuple(self.shape[axis] for axis in self.order), self.element)]

    @property
    def flops(self) -> int:
        """It does no arithmetic, so each element that it moves counts as one."""
        return prod(self.shape)

    def reference(self, arrays: Sequence[Array]) -> list[Array]:
        return [np.ascontiguousarray(arrays[0].transpose(self.order))]

    def cases(self) -> list[Case]:
        return [replace(case, relative=0) for case in super().cases()]

    def in_linalg(self, function: Function, given: Operands) -> list[Tensor]:
        return [linalg.transpose(function, given.tensors[0], self.order)]

    def with_types(self, text: str) -> Self:
        return replace(self, element=text)
