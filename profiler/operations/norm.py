"""LayerNorm and RMSNorm along the last dimension."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from ..core.arrays import Array
from ..emitters.epilogue import REDUCE, Epilogue, EpilogueWriter, Fused
from .cases import Case
from .epilogues import write_steps
from .row_operation import RowOperation

_EPSILON = 1e-5


@dataclass(frozen=True)
class Norm(RowOperation):
    """The operands are the source, any residual that is added to it first, the weights, and for
    LayerNorm the bias."""

    adds_residual: bool = False

    kinds = ("layer_norm", "rms_norm")
    aliases: ClassVar = {"layernorm": "layer_norm", "rmsnorm": "rms_norm"}
    example = "layer_norm_128x384_f32, or rms_norm_128x576_f32_add to add a residual first"

    @classmethod
    def from_name(cls, kind: str, rest: str) -> Self | None:
        plain = super().from_name(kind, rest.removesuffix("_add"))
        return plain and replace(plain, adds_residual=rest.endswith("_add"))

    @property
    def name(self) -> str:
        return super().name + ("_add" if self.adds_residual else "")

    @property
    def is_centred(self) -> bool:
        return self.kind == "layer_norm"

    @property
    def epilogue(self) -> Epilogue:
        dims = [*(["mn"] if self.adds_residual else []), "n", *(["n"] if self.is_centred else [])]
        writer = EpilogueWriter([Fused(each, self.element) for each in dims], self.element)
        do, unused = writer.do, iter(range(1, len(dims) + 1))

        def mean(value: int) -> int:
            total = do(REDUCE, value, attribute="arith.addf")
            return do("arith.divf", total, writer.number(self.length))

        x = do("arith.addf", 0, next(unused)) if self.adds_residual else 0
        x = do("arith.subf", x, mean(x)) if self.is_centred else x
        variance = do("arith.addf", mean(do("arith.mulf", x, x)), writer.number(_EPSILON))
        x = do("arith.mulf", x, do("math.rsqrt", variance))
        write_steps(writer, ["scale", "bias"] if self.is_centred else ["scale"], x, unused)
        return writer.epilogue

    @property
    def flops(self) -> int:
        return (7 if self.is_centred else 4) * self.rows * self.length

    def reference(self, arrays: Sequence[Array]) -> list[Array]:
        x, *rest = arrays
        x = x + rest.pop(0) if self.adds_residual else x
        x = x - x.mean(-1, keepdims=True) if self.is_centred else x
        scaled = x / np.sqrt((x * x).mean(-1, keepdims=True) + _EPSILON) * rest[0]
        return [scaled + rest[1] if self.is_centred else scaled]

    def cases(self) -> list[Case]:
        """The second case is off centre, which ruins a variance that is taken without the mean."""
        x, *rest = self.sample_arguments()
        cases = [
            self.case_of("random inputs", [x, *rest]),
            self.case_of("shifted rows", [x + 3, *rest]),
        ]
        return [replace(case, relative=case.relative * (5 + self.length / 256)) for case in cases]

    def plain(self) -> Self:
        return replace(self, adds_residual=False)

    def without_epilogue(self) -> Self:
        return self.plain()
