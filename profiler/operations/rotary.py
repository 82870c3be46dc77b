"""Rotary position embedding, as language models apply it to queries and keys."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.arrays import Array
from ..core.errors import ProfilerError
from ..emitters import linalg
from ..emitters.builder import Function, Tensor
from ..emitters.epilogue import Epilogue, EpilogueWriter, Fused, Operands, Step, after, mapped
from .base import Operand
from .row_operation import RowOperation


@dataclass(frozen=True)
class Rotary(RowOperation):
    """Each element of a row's first half turns with the one at its place in the second."""

    kinds = ("rotary",)
    example = "rotary_1152x64_f32: the rows of all heads, their length, and the type"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.length % 2:
            raise ProfilerError(f"rotary needs rows of two halves, not of {self.length}.")

    @property
    def inputs(self) -> list[Operand]:
        names = ("source", "cosines", "sines")
        return [Operand(name, self.result_shape, self.element) for name in names]

    @property
    def flops(self) -> int:
        return 3 * self.rows * self.length

    def reference(self, arrays: Sequence[Array]) -> list[Array]:
        source, cosines, sines = arrays
        first, second = np.split(source, 2, axis=-1)
        return [source * cosines + np.concatenate([-second, first], axis=-1) * sines]

    def in_linalg(self, function: Function, given: Operands) -> list[Tensor]:
        half = (self.size("rows"), self.length // 2)
        first, second = (linalg.crop(function, given.lhs, half, (0, at)) for at in (0, half[1]))
        negated = mapped(
            function, second, Epilogue(steps=(Step("arith.negf", (0,), self.element),))
        )
        writer = EpilogueWriter([Fused("mn", self.element)] * 3, self.element)
        writer.do("arith.addf", writer.do("arith.mulf", 1, 2), writer.do("arith.mulf", 0, 3))
        turned = linalg.concatenate(function, [negated, first], 1)
        return [after(function, turned, "mn", Operands((), writer.epilogue, given.tensors))]
