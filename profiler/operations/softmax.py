"""Softmax along the last dimension."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..core.arrays import Array
from ..emitters import linalg
from ..emitters.builder import Function, Tensor
from ..emitters.epilogue import REDUCE, Epilogue, EpilogueWriter, Operands
from .cases import Case
from .row_operation import RowOperation


@dataclass(frozen=True)
class Softmax(RowOperation):
    kinds = ("softmax",)
    example = "softmax_1848x77_f32: rows, their length, and the type"

    @property
    def epilogue(self) -> Epilogue:
        writer = EpilogueWriter((), self.element)
        peak = writer.do(REDUCE, 0, attribute="arith.maximumf")
        powers = writer.do("math.exp", writer.do("arith.subf", 0, peak))
        writer.do("arith.divf", powers, writer.do(REDUCE, powers, attribute="arith.addf"))
        return writer.epilogue

    @property
    def flops(self) -> int:
        """Each element takes a comparison, a difference, a power, a sum and a quotient."""
        return 5 * self.rows * self.length

    def reference(self, arrays: Sequence[Array]) -> list[Array]:
        powers = np.exp(arrays[0] - arrays[0].max(-1, keepdims=True))
        return [powers / powers.sum(-1, keepdims=True)]

    def cases(self) -> list[Case]:
        """The second case overflows unless each row's maximum is subtracted, and is partly
        masked."""
        (scores,) = self.sample_arguments()
        masked = 8 * scores + np.float32(200) * scores[:, :1]
        masked[:, 1::3] = -np.inf
        cases = [self.case_of("random inputs", [scores]), self.case_of("masked rows", [masked])]
        # IREE adds a row's terms in order, so the error of its sum grows with their number.
        return [replace(case, relative=case.relative * (2 + self.length / 256)) for case in cases]

    def in_linalg(self, function: Function, given: Operands) -> list[Tensor]:
        return [linalg.softmax(function, given.lhs)]
