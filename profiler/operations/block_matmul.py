"""Matmuls whose weights are quantised in blocks along K."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import log2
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
    converted,
    elementwise,
    evaluate,
)
from .base import Operand, Operation
from .cases import Case
from .epilogues import (
    OPERAND_DIMS,
    STEPS_PATTERN,
    apply_steps,
    check_steps,
    epilogue_of,
    write_steps,
)
from .fusing import Fusing
from .names import RANGE_PATTERN, SIZE_PATTERN, parse_sizes_of_name
from .norm import Norm
from .quantize import Quantize

_NAME = re.compile(
    f"(?P<sizes>{RANGE_PATTERN}(?:x{SIZE_PATTERN}){{2}})_(?P<lhs>f32|i8)_(?P<rhs>u?i[48])"
    f"_b(?P<block>{SIZE_PATTERN})(?P<zeros>_zp(?:f32)?)?(?:_s(?P<scales>b?f16))?"
    f"(?:_(?P<norm>rms_norm|layer_norm))?(?P<rounded>_rounded)?(?P<gated>_gated)?{STEPS_PATTERN}",
    re.ASCII,
)
BLOCKS = (16, 32, 64, 128, 256)
GATED = "gated_"
"""This starts the names of a gated product's second weights, scales and zeros."""
_NEAR_A_TIE, _MOST_NUDGES = 1e-4, 40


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
    scale_type: str = "f32"
    norm: str = ""
    """Each row of lhs first goes through this kind of norm."""
    own_norm: Epilogue | None = None
    """A model's arithmetic for that norm, whose operands run along K. It is not in the name."""
    rounds_lhs: bool = False
    """If so, an lhs of f32 is then rounded to i8 in blocks, as `block_quantize` does."""
    is_gated: bool = False
    """If so, the product with a second set of weights is the epilogue's first operand."""

    kinds = ("block_matmul",)
    example = (
        "block_matmul_1x4096x4096_f32_ui4_b32: M, N and K, the types of lhs (f32 or i8) and of the "
        "weights (i4, ui4, i8 or ui8), and the block. _zp or _zpf32 then adds zero points, "
        "and any of _sbf16 or _sf16, _rms_norm or _layer_norm, _rounded and _gated may follow"
    )
    suite_keys: ClassVar = {"shape": None, "dtype": "f32:ui4", "block": "32"}
    default_suite = "quantized"
    dynamic_fields = ("m",)

    def __post_init__(self) -> None:
        if self.block not in BLOCKS or self.k % self.block:
            raise ProfilerError(
                f"a block must divide K, and be one of {', '.join(map(str, BLOCKS))}."
            )
        if self.lhs_type != "f32" and (self.norm or self.rounds_lhs):
            raise ProfilerError("only an lhs of f32 can have a norm or be rounded.")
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
            scale_type=match["scales"] or "f32",
            norm=match["norm"] or "",
            rounds_lhs=bool(match["rounded"]),
            is_gated=bool(match["gated"]),
        )

    @classmethod
    def from_suite(cls, kind: str, values: Mapping[str, str]) -> Operation:
        return cls.parse(
            f"{kind}_{values['shape']}_{values['dtype'].replace(':', '_')}_b{values['block']}"
        )

    @property
    def name(self) -> str:
        optional = {
            "zpf32" if self.zero_type == "f32" else "zp": self.zero_type,
            f"s{self.scale_type}": self.scale_type != "f32",
            self.norm: self.norm,
            "rounded": self.rounds_lhs,
            "gated": self.is_gated,
        }
        sizes, words = crossed((self.size("m"), self.n, self.k)), filter(optional.get, optional)
        types = self.lhs_type, self.weight_type
        return "_".join([self.kind, sizes, *types, f"b{self.block}", *words, *self.tail])

    def canonical(self) -> Self:
        return replace(super().canonical(), known_zero=None, own_norm=None)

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
    def factor_type(self) -> str:
        """The weights are multiplied by an lhs of this type."""
        return "i8" if self.rounds_lhs else self.lhs_type

    @property
    def sides(self) -> tuple[str, ...]:
        """Each set of weights has one of these in front of its operands' names."""
        return ("", GATED) if self.is_gated else ("",)

    @property
    def _norm(self) -> Norm:
        return Norm.sized(self.norm, rows=self.size("m"), length=self.k)

    @property
    def _rounding(self) -> Quantize:
        return Quantize.sized(
            "block_quantize", rows=self.size("m") * self.blocks, length=self.block
        )

    @property
    def prologue(self) -> Epilogue:
        """This is the norm's program for a row."""
        return self.own_norm or (self._norm.epilogue if self.norm else Epilogue())

    @property
    def inputs(self) -> list[Operand]:
        m, by_block = self.size("m"), (self.n, self.blocks)
        inputs = [Operand("lhs", (m, self.k), self.lhs_type)]
        if self.lhs_type == "i8":
            inputs.append(Operand("lhs_scales", (m, self.blocks), "f32"))
        for number, each in enumerate(self.prologue.operands):
            inputs.append(Operand(f"norm{number}", (self.k,), each.element))
        for side in self.sides:
            stored = byte_type(self.weight_type)
            inputs.append(Operand(f"{side}weights", (self.n, self.k), stored, True))
            inputs.append(Operand(f"{side}scales", by_block, self.scale_type, True))
            if self.zero_type:
                inputs.append(Operand(f"{side}zeros", by_block, self.zero_type, True))
        return inputs

    @property
    def outputs(self) -> list[Operand]:
        return [Operand("result", self.result_shape, "f32")]

    @property
    def epilogue(self) -> Epilogue:
        """A gated product's steps work on its first product, which then multiplies the second."""
        if not self.is_gated:
            return epilogue_of(self.tail, "f32")
        dims = ["mn", *(OPERAND_DIMS[name] for name in self.tail if name in OPERAND_DIMS)]
        writer = EpilogueWriter([Fused(each, "f32") for each in dims], "f32")
        writer.do("arith.mulf", write_steps(writer, self.tail, 0, iter(range(2, len(dims) + 1))), 1)
        return writer.epilogue

    def fused_inputs(self, epilogue: Epilogue) -> list[Operand]:
        return super().fused_inputs(epilogue)[self.is_gated :]

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k * len(self.sides)

    @property
    def bytes(self) -> int:
        """The weights count at their packed size."""
        count = self.n * self.k * len(self.sides)
        return super().bytes - count + bytes_of(count, self.weight_type)

    @property
    def flip_spread(self) -> float:
        return 0.1 / self.k**0.5 if self.norm and self.rounds_lhs else 0

    def _normalized(self, arrays: Sequence[Array]) -> Array:
        given = arrays[: 1 + len(self.prologue.operands)]
        return self._norm.reference(given)[0] if self.norm else arrays[0]

    def _factors(self, arrays: Sequence[Array], dtype: type) -> list[Array]:
        """Return lhs, and then each rhs."""
        named = dict(zip((each.name for each in self.inputs), arrays, strict=False))

        def dequantized(values: Array, scales: Array, zeros: Array | float = 0) -> Array:
            blocks: Array = values.reshape(*scales.shape, -1).astype(dtype)
            blocks -= np.asarray(zeros, dtype)[..., None]
            blocks *= scales[..., None].astype(dtype)
            return blocks.reshape(-1, self.k)

        lhs = self._normalized(arrays)
        if self.rounds_lhs:
            lhs = dequantized(*self._rounding.reference([lhs.reshape(-1, self.block)]))
        elif self.lhs_type == "i8":
            lhs = dequantized(lhs, named["lhs_scales"])
        stored = (
            (named[f"{side}weights"], named[f"{side}scales"], named.get(f"{side}zeros", self.zero))
            for side in self.sides
        )
        return [lhs, *(dequantized(*each).T for each in stored)]

    def reference(self, arrays: Sequence[Array]) -> list[Array]:
        lhs, rhs, *gated = self._factors(arrays, np.float64)
        result = apply_steps(self.tail, lhs @ rhs, "mn", arrays[len(self.inputs) :])
        return [result * (lhs @ gated[0]) if gated else result]

    def numpy_rival(self) -> Callable[[], object]:
        lhs, *rhs = self._factors(self.sample_arguments(), np.float32)
        return partial(np.matmul, lhs, np.concatenate(rhs, 1) if self.is_gated else rhs[0])

    def sample_arguments(self) -> list[Array]:
        """The scales are chosen to give results of about 1."""
        arrays, values = super().sample_arguments(), range_of(self.weight_type)
        for place, each in enumerate(self.inputs):
            if (
                each.name.endswith(("weights", "zeros"))
                and len(values) == 16
                and each.element != "f32"
            ):
                arrays[place] = (arrays[place] & 15) + values[0]
            elif each.name.endswith("scales"):
                divisor = 64 if each.name == "lhs_scales" else len(values) * self.k**0.5 / 8
                arrays[place] = (arrays[place] / divisor).astype(arrays[place].dtype)
        return arrays

    def cases(self) -> list[Case]:
        """The first case has only the ends of each type, on which an instruction may saturate."""
        arrays, types = self.sample_arguments(), {"lhs": self.lhs_type, "weights": self.weight_type}
        if self.rounds_lhs:
            self._move_from_ties(arrays)
        ends = [
            np.full_like(array, range_of(types[each.name])[-(each.name != "lhs")])
            if types.get(each.name, "f32") != "f32"
            else array
            for array, each in zip(arrays, self.arguments, strict=True)
        ]
        cases = self.case_of("the types' ends", ends), self.case_of("random inputs", arrays)
        return [replace(case, relative=case.relative * (5 + self.k / 256)) for case in cases]

    def away_from_ties(self, first: Array) -> Array:
        if self.rounds_lhs and not self.norm:
            self._move_from_ties([first := first.copy()])
        return first

    def _move_from_ties(self, arrays: list[Array]) -> None:
        """Change the elements of lhs that a last bit could round to either side."""
        for _ in range(_MOST_NUDGES):
            lhs = self._normalized([arrays[0].astype(np.float64), *arrays[1:]])
            blocks = abs(lhs.reshape(-1, self.block))
            is_near = abs(blocks * 127 / blocks.max(-1, keepdims=True) % 1 - 0.5) < _NEAR_A_TIE
            if not is_near.any():
                return
            arrays[0][is_near.reshape(lhs.shape)] *= 0.9

    def in_linalg(self, function: Function, given: Operands) -> list[Tensor]:
        named = dict(zip((each.name for each in self.inputs), given.tensors, strict=True))

        def dequantized(values: Tensor, scales: Tensor, zeros: Tensor | float) -> Tensor:
            values = linalg.reshape(function, values, (values.shape[0], self.blocks, self.block))
            scales = converted(function, scales, "f32")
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

        lhs, by_block = named["lhs"], (self.size("m"), self.blocks)
        if self.norm:
            operands = given.tensors[1 : 1 + len(self.prologue.operands)]
            (lhs,) = self._norm.in_linalg(function, Operands((lhs,), self.prologue, operands))
        if self.rounds_lhs:
            rows = linalg.reshape(function, lhs, self._rounding.result_shape)
            steps, scales = self._rounding.in_linalg(
                function, Operands((rows,), self._rounding.epilogue)
            )
            lhs = linalg.reshape(function, steps, lhs.shape)
            named["lhs_scales"] = linalg.reshape(function, scales, by_block)
        lhs = dequantized(lhs, named["lhs_scales"], 0) if self.factor_type == "i8" else lhs
        lhs, products = linalg.reshape(function, lhs, (*by_block, self.block)), []
        for side in self.sides:
            zeros = named.get(f"{side}zeros", self.zero)
            rhs = dequantized(named[f"{side}weights"], named[f"{side}scales"], zeros)
            factors = lhs, rhs, function.zeros(self.result_shape, "f32")
            products.append(linalg.contraction(function, "mnbk", ("mbk", "nbk", "mn"), factors, ()))
        return [
            after(function, products[0], "mn", replace(given, fused=(*products[1:], *given.fused)))
        ]

    def plain(self) -> Self:
        return replace(self, tail=(), scale_type="f32", norm="", own_norm=None)

    def without_epilogue(self) -> Self:
        return replace(self, tail=())

    @property
    def position(self) -> list[float]:
        return [log2(size) for size in (self.m, self.k, self.n, self.k)]

    @property
    def family(self) -> Hashable:
        return self.kind, self.factor_type, BITS[self.weight_type], self.block, self.is_gated


def byte_type(element: str) -> str:
    """Return the 8-bit type of the same sign."""
    return element.replace("4", "8")
