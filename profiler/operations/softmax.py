"""Softmax along the last dimension."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Self

import numpy as np

from ..core.arrays import Array
from ..core.errors import unknown
from ..emitters.builder import Function, Tensor
from ..emitters.epilogue import Operands
from .base import SHAPE_PATTERN, Operand, Operation, parse_shape
from .cases import Case


@dataclass(frozen=True)
class Softmax(Operation):
    rows: int
    length: int
    element: str = "f32"

    kinds = ("softmax",)
    example = "softmax_1848x77_f32: rows, their length, and the type"
    default_suite = "bert"

    def __post_init__(self) -> None:
        if self.element != "f32":
            raise unknown("type for softmax", self.element, ["f32"])
        super().__post_init__()

    @classmethod
    def from_name(cls, kind: str, rest: str) -> Self | None:
        match = re.fullmatch(rf"({SHAPE_PATTERN})_(\w+)", rest, re.ASCII)
        if not match:
            return None
        *leading, length = parse_shape(match[1])
        return cls(kind, prod(leading), length, match[2])

    @property
    def name(self) -> str:
        return f"softmax_{self.rows}x{self.length}_{self.element}"

    @property
    def inputs(self) -> list[Operand]:
        return [Operand("source", (self.rows, self.length), self.element)]

    @property
    def outputs(self) -> list[Operand]:
        return [replace(self.inputs[0], name="result")]

    @property
    def flops(self) -> int:
        """A comparison, a difference, a power, a sum and a quotient for each element."""
        return 5 * self.rows * self.length

    def reference(self, arrays: Sequence[Array]) -> list[Array]:
        powers = np.exp(arrays[0] - arrays[0].max(-1, keepdims=True))
        return [powers / powers.sum(-1, keepdims=True)]

    def cases(self) -> list[Case]:
        """The second overflows unless each row's largest is taken off, and has masked elements."""
        (scores,) = self.sample_arguments()
        masked = 8 * scores + np.float32(200) * scores[:, :1]
        masked[:, 1::3] = -np.inf
        cases = [self.case_of("random inputs", [scores]), self.case_of("masked rows", [masked])]
        # IREE adds a row's terms in order, so the error of its sum grows with their number.
        return [replace(case, relative=case.relative * (2 + self.length / 256)) for case in cases]

    def in_linalg(self, function: Function, given: Operands) -> list[Tensor]:
        source = given.tensors[0]
        out = function.empty(source.shape, source.element)
        text = (
            f"linalg.softmax dimension(1) ins({source.name} : {source.type}) "
            f"outs({out.name} : {out.type}) ->"
        )
        return [function.tensor("result", text, source.shape, source.element)]

    def with_types(self, text: str) -> Self:
        return replace(self, element=text)
