"""Matmuls whose weights are quantised in blocks along K."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import numpy as np

from ..core.arrays import Array
from ..core.elements import BITS, bytes_of, middle_of, range_of
from ..core.errors import ProfilerError
from ..core.sizes import Shape, crossed
from ..emitters import linalg
from ..emitters.builder import Function, Tensor
from ..emitters.epilogue import (
    Epilogue,
    EpilogueWriter,
    Fused,
    Operands,
    after,
    elementwise,
    evaluate,
)
from .base import RANGE_PATTERN, SIZE_PATTERN, Fusing, Operand, Operation, parse_sizes_of_name
from .cases import Case
from .epilogues import STEPS_PATTERN, apply_steps, check_steps, epilogue_of

_NAME = re.compile(
    f"(?P<sizes>{RANGE_PATTERN}(?:x{SIZE_PATTERN}){{2}})_(?P<lhs>f32|i8)_(?P<rhs>u?i[48])"
    f"_b(?P<block>{SIZE_PATTERN})(?P<zeros>_zp(?:f32)?)?{STEPS_PATTERN}",
    re.ASCII,
)
BLOCKS = (16, 32, 64, 128, 256)


@dataclass(frozen=True)
class BlockMatmul(Fusing):
    """`lhs[m, k] @ ((weights[n, k] - zeros[n, block]) * scales[n, block]).T`, in f32.

    The weights are constant. They are given one to a byte, and recipes pack them. An lhs of i8
    has a scale for each block too.
    """

    m: int
    n: int
    k: int
    lhs_type: str
    weight_type: str
    block: int
    zero_type: str = ""
    """Without a type, each zero point is `known_zero`."""
    tail: tuple[str, ...] = ()
    known_zero: float | None = None
    """It is the middle of the type by default, and is not part of the name."""

    kinds = ("block_matmul",)
    example = (
        "block_matmul_1x4096x4096_f32_ui4_b32: M, N and K, the types of lhs (f32 or i8) and of the "
        "weights (i4, ui4, i8 or ui8), and the block. _zp or _zpf32 then adds zero points"
    )
    suite_keys: ClassVar = {"shape": None, "dtype": "f32:ui4", "block": "32"}
    default_suite = "quantized"
    dynamic_fields = ("m",)

    def __post_init__(self) -> None:
        if self.block not in BLOCKS or self.k % self.block:
            raise ProfilerError(
                f"a block must divide K, and be one of {', '.join(map(str, BLOCKS))}."
            )
        check_steps(self.tail, "f32")
        super().__post_init__()

    @classmethod
    def from_name(cls, kind: str, rest: str) -> Self | None:
        if not (match := _NAME.fullmatch(rest)):
            return None
        return cls.sized(
            kind,
            **dict(zip("mnk", parse_sizes_of_name(match["sizes"]), strict=True)),
            lhs_type=match["lhs"],
            weight_type=match["rhs"],
            block=int(match["block"]),
            zero_type={"_zp": byte_type(match["rhs"]), "_zpf32": "f32"}.get(match["zeros"], ""),
            tail=tuple(match["steps"].split("_")[1:]),
        )

    @classmethod
    def from_suite(cls, kind: str, values: Mapping[str, str]) -> Operation:
        return cls.parse(
            f"{kind}_{values['shape']}_{values['dtype'].replace(':', '_')}_b{values['block']}"
        )

    @property
    def name(self) -> str:
        zeros = ["zpf32" if self.zero_type == "f32" else "zp"] if self.zero_type else []
        sizes = crossed((self.size("m"), self.n, self.k))
        return "_".join(
            [
                self.kind,
                sizes,
                self.lhs_type,
                self.weight_type,
                f"b{self.block}",
                *zeros,
                *self.tail,
            ]
        )

    def canonical(self) -> Self:
        return replace(super().canonical(), known_zero=None)

    @property
    def blocks(self) -> int:
        return self.k // self.block

    @property
    def zero(self) -> float:
        return middle_of(self.weight_type) if self.known_zero is None else self.known_zero

    @property
    def result_shape(self) -> Shape:
        return self.size("m"), self.n

    @property
    def result_dims(self) -> str:
        return "mn"

    @property
    def inputs(self) -> list[Operand]:
        m, by_block = self.size("m"), (self.n, self.blocks)
        inputs = [Operand("lhs", (m, self.k), self.lhs_type)]
        if self.lhs_type == "i8":
            inputs.append(Operand("lhs_scales", (m, self.blocks), "f32"))
        inputs.append(Operand("weights", (self.n, self.k), byte_type(self.weight_type), True))
        inputs.append(Operand("scales", by_block, "f32", True))
        if self.zero_type:
            inputs.append(Operand("zeros", by_block, self.zero_type, True))
        return inputs

    @property
    def outputs(self) -> list[Operand]:
        return [Operand("result", self.result_shape, "f32")]

    @property
    def epilogue(self) -> Epilogue:
        return epilogue_of(self.tail, "f32")

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def bytes(self) -> int:
        """The weights count at their packed size."""
        return super().bytes - self.n * self.k + bytes_of(self.n * self.k, self.weight_type)

    def _factors(self, arrays: Sequence[Array], dtype: type) -> tuple[Array, Array]:
        named = dict(zip((each.name for each in self.inputs), arrays, strict=False))

        def dequantized(values: Array, scales: Array, zeros: Array | float) -> Array:
            blocks: Array = values.reshape(len(values), self.blocks, -1).astype(dtype)
            blocks -= np.asarray(zeros, dtype)[..., None]
            blocks *= scales[..., None]
            return blocks.reshape(len(values), -1)

        lhs = (
            dequantized(named["lhs"], named["lhs_scales"], 0)
            if self.lhs_type == "i8"
            else named["lhs"]
        )
        return lhs, dequantized(named["weights"], named["scales"], named.get("zeros", self.zero)).T

    def reference(self, arrays: Sequence[Array]) -> list[Array]:
        product = np.matmul(*self._factors(arrays, np.float64))
        return [apply_steps(self.tail, product, "mn", arrays[len(self.inputs) :])]

    def numpy_rival(self) -> Callable[[], object]:
        return partial(np.matmul, *self._factors(self.sample_arguments(), np.float32))

    def sample_arguments(self) -> list[Array]:
        """The scales are chosen to give results of about 1."""
        arrays, values = super().sample_arguments(), range_of(self.weight_type)
        for place, each in enumerate(self.inputs):
            if each.name in ("weights", "zeros") and len(values) == 16 and each.element != "f32":
                arrays[place] = (arrays[place] & 15) + values[0]
            elif each.name.endswith("scales"):
                arrays[place] /= 64 if each.name == "lhs_scales" else len(values) * self.k**0.5 / 8
        return arrays

    def cases(self) -> list[Case]:
        """The first case has only the ends of each type, on which an instruction may saturate."""
        arrays, types = self.sample_arguments(), {"lhs": self.lhs_type, "weights": self.weight_type}
        ends = [
            np.full_like(array, range_of(types[each.name])[-(each.name != "lhs")])
            if types.get(each.name, "f32") != "f32"
            else array
            for array, each in zip(arrays, self.arguments, strict=True)
        ]
        cases = self.case_of("the types' ends", ends), self.case_of("random inputs", arrays)
        return [replace(case, relative=case.relative * (5 + self.k / 256)) for case in cases]

    def in_linalg(self, function: Function, given: Operands) -> list[Tensor]:
        named = dict(zip((each.name for each in self.inputs), given.tensors, strict=True))

        def dequantized(values: Tensor, scales: Tensor, zeros: Tensor | float) -> Tensor:
            values = linalg.reshape(function, values, (values.shape[0], self.blocks, self.block))
            others = [scales, zeros] if isinstance(zeros, Tensor) else [scales]
            writer = EpilogueWriter([Fused("", each.element) for each in others], "f32")
            zero = (
                writer.convert(2, zeros.element, "f32")
                if isinstance(zeros, Tensor)
                else writer.number(zeros)
            )
            writer.do(
                "arith.mulf",
                writer.do("arith.subf", writer.convert(0, values.element, "f32"), zero),
                1,
            )
            inputs = [(values, (0, 1, 2)), *((each, (0, 1)) for each in others)]
            body = partial(evaluate, function, writer.epilogue, element=values.element)
            return elementwise(function, inputs, values.shape, "f32", body)

        lhs = named["lhs"]
        lhs = dequantized(lhs, named["lhs_scales"], 0) if self.lhs_type == "i8" else lhs
        lhs = linalg.reshape(function, lhs, (self.size("m"), self.blocks, self.block))
        rhs = dequantized(named["weights"], named["scales"], named.get("zeros", self.zero))
        operands = lhs, rhs, function.zeros(self.result_shape, "f32")
        sums = linalg.contraction(function, "mnbk", ("mbk", "nbk", "mn"), operands, ())
        return [after(function, sums, "mn", given)]

    def plain(self) -> Self:
        return replace(self, tail=())

    def without_epilogue(self) -> Self:
        return self.plain()

    @property
    def family(self) -> Hashable:
        return self.kind, self.lhs_type, BITS[self.weight_type], self.block


def byte_type(element: str) -> str:
    """Return the 8-bit type of the same sign."""
    return element.replace("4", "8")
