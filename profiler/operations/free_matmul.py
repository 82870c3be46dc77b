"""A batch of products whose columns or depth are known only at run time, as in an alignment."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..core.arrays import Array
from ..core.sizes import crossed
from ..emitters import linalg
from ..emitters.builder import Function, Tensor
from ..emitters.epilogue import Operands
from .base import Operand, Operation
from .cases import Case
from .names import SHAPE_PATTERN, parse_sizes_of_name

_SIZES = ("batch", "m", "n", "k")
# Past the widest tile, and past a block of a long sum.
_MOST_CHECKED = 300
_RELATIVE_ERROR = 1e-5


@dataclass(frozen=True)
class FreeMatmul(Operation):
    """Every size may be a range, so nothing is packed ahead of time."""

    batch: int
    m: int
    n: int
    k: int

    kinds = ("free_matmul",)
    dynamic_fields = _SIZES
    example = "free_matmul_2x1..512x1..512x96_f32: the batch, M, N and K, and the type"

    @classmethod
    def from_name(cls, kind: str, rest: str) -> "FreeMatmul | None":
        match = re.fullmatch(f"({SHAPE_PATTERN})_f32", rest)
        sizes = parse_sizes_of_name(match[1]) if match else []
        return cls.sized(kind, **dict(zip(_SIZES, sizes, strict=True))) if len(sizes) == 4 else None

    @property
    def name(self) -> str:
        return f"{self.kind}_{crossed(map(self.size, _SIZES))}_f32"

    @property
    def inputs(self) -> list[Operand]:
        batch, m, n, k = map(self.size, _SIZES)
        return [Operand("lhs", (batch, m, k), "f32"), Operand("rhs", (batch, k, n), "f32")]

    @property
    def outputs(self) -> list[Operand]:
        return [Operand("result", tuple(map(self.size, _SIZES[:3])), "f32")]

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    def reference(self, arrays: Sequence[Array]) -> list[Array]:
        return [arrays[0] @ arrays[1]]

    def case_of(self, label: str, arrays: Sequence[Array]) -> Case:
        return Case(
            label, arrays, super().case_of(label, arrays).expected, relative=_RELATIVE_ERROR
        )

    def cases_in_range(self) -> list[Case]:
        return self.separate_cases(dict.fromkeys(_SIZES[1:], _MOST_CHECKED) | {"batch": 2})

    def in_linalg(self, function: Function, given: Operands) -> list[Tensor]:
        zeros = function.zeros(self.outputs[0].shape, "f32")
        return [linalg.named(function, "linalg.batch_matmul", given.lhs, given.rhs, zeros, ())]
