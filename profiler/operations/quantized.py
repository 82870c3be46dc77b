"""Matmuls and convolutions of 8-bit integers that have zero points."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from ..core.arrays import Array
from ..core.elements import middle_of, range_of
from ..core.errors import ProfilerError
from ..core.sizes import Shape, Size
from ..emitters.builder import Function, Tensor
from ..emitters.epilogue import Epilogue, EpilogueWriter, Fused, Operands, after, centred
from .base import KINDS, Operand, Operation
from .cases import Case
from .conv import Conv
from .epilogues import (
    OPERAND_DIMS,
    STEPS_PATTERN,
    apply_steps,
    check_steps,
    rounded,
    write_rounding,
    write_steps,
)
from .fusing import Fusing
from .matmul import Matmul
from .product import Product

Given = TypeVar("Given")
_PREFIX = "quantized_"
_NAME = re.compile(
    "(?P<sizes>.+?)_(?P<lhs>u?i8)_(?P<rhs>u?i8)_(?P<result>i32|f32|u?i8)(?P<zeros>_zp)?"
    f"(?P<const>_const)?{STEPS_PATTERN}",
    re.ASCII,
)
_DEEPEST = (2**31 - 1) // 255**2
_BYTE_DEVIATION = 74


@dataclass(frozen=True)
class QuantizedProduct(Fusing):
    """The exact sums of `(lhs - lhs_zero) * (rhs - rhs_zero)`, as i32.

    For any other result they are multiplied by a scale for each column before the steps of `tail`.
    For an 8-bit one they are then rounded, moved by a zero point and clamped.
    """

    product: Product
    """This has the same sizes and no zero points. It is row-major, or has its channels last."""
    lhs_type: str
    rhs_type: str
    result_type: str
    has_rhs_zero: bool = False
    """If so, each column has its own zero point. If not, that is the middle of the type."""
    tail: tuple[str, ...] = ()
    known_zeros: tuple[int | None, int | None] = (None, None)
    """A zero point that is a number in a model is no operand, and is not part of the name."""

    kinds = tuple(_PREFIX + kind for kind in (*Matmul.kinds[:2], *Conv.kinds[:3]))
    example = (
        "quantized_matmul_128x384x384_ui8_i8_f32_const or "
        "quantized_conv2d_nhwc_1x56x56x64_64x3x3_s1_p1_ui8_i8_ui8_const_bias: a product's sizes, "
        "and the types of lhs, rhs and result. _zp follows those if rhs has zero points"
    )
    suite_keys: ClassVar = {"shape": None, "dtype": "ui8:i8:f32"}
    default_suite = "quantized"
    dynamic_fields = ("batch", "m", "images", "height", "width")

    def __post_init__(self) -> None:
        check_steps(self.tail, self._step_type)
        if self.product.k > _DEEPEST:
            raise ProfilerError(f"a sum of more than {_DEEPEST:,} such terms may not fit in i32.")
        if self.product.layout == "nchw":
            raise ProfilerError(f"a {self.kind} has its channels last; it cannot be nchw.")
        super().__post_init__()

    @classmethod
    def of(cls, product: Product, *types: str, **fields: Any) -> Self:
        lhs, rhs, result = types
        return cls(
            _PREFIX + product.kind, product, lhs, rhs, result, ranges=product.ranges, **fields
        )

    @classmethod
    def from_name(cls, kind: str, rest: str) -> Self | None:
        match, plain = _NAME.fullmatch(rest), kind.removeprefix(_PREFIX)
        product = match and KINDS[plain].from_name(
            plain, f"{match['sizes']}_i8{match['const'] or ''}"
        )
        if not match or not isinstance(product, Product):
            return None
        types, tail = match.group("lhs", "rhs", "result"), tuple(match["steps"].split("_")[1:])
        return cls.of(product, *types, has_rhs_zero=bool(match["zeros"]), tail=tail)

    @classmethod
    def from_suite(cls, kind: str, values: Mapping[str, str]) -> Operation:
        """`shape` is all that stands between the kind and the types in a name."""
        return cls.parse(f"{kind}_{values['shape']}_{values['dtype'].replace(':', '_')}_const")

    @property
    def name(self) -> str:
        sizes = self.product.name.partition("_i8")[0]
        parts = [sizes, self.lhs_type, self.rhs_type, self.result_type]
        if self.has_rhs_zero:
            parts.append("zp")
        return _PREFIX + "_".join([*parts, *self.product.name_ending, *self.tail])

    def size(self, name: str) -> Size:
        return self.product.size(name)

    def _with(self, product: Product) -> Self:
        return replace(self, product=product, ranges=product.ranges)

    def canonical(self) -> Self:
        return replace(self._with(self.product.canonical()), known_zeros=(None, None))

    def at(self, sizes: Mapping[str, int]) -> Self:
        return self._with(self.product.at(sizes))

    @property
    def result_shape(self) -> Shape:
        return self.product.result_shape

    @property
    def result_dims(self) -> str:
        return self.product.result_dims

    @property
    def inputs(self) -> list[Operand]:
        product, (lhs_zero, rhs_zero) = self.product, self.known_zeros
        is_constant = product.constant_weights
        inputs = [Operand("lhs", product.lhs_shape, self.lhs_type)]
        if lhs_zero is None:
            inputs.append(Operand("lhs_zero", (), self.lhs_type))
        inputs.append(Operand("rhs", product.rhs_shape, self.rhs_type, is_constant))
        if self.has_rhs_zero and rhs_zero is None:
            inputs.append(Operand("rhs_zero", (product.n,), self.rhs_type, is_constant))
        return inputs

    def split(self, given: Iterable[Given]) -> tuple[Given, Given | int, Given, Given | int]:
        """Return lhs and rhs, each followed by its zero point, from a value for each input."""
        named = dict(zip((each.name for each in self.inputs), given, strict=False))
        lhs_zero, rhs_zero = self.known_zeros
        rhs_zero = rhs_zero if self.has_rhs_zero else middle_of(self.rhs_type)
        return (
            named["lhs"],
            named["lhs_zero"] if lhs_zero is None else lhs_zero,
            named["rhs"],
            named["rhs_zero"] if rhs_zero is None else rhs_zero,
        )

    @property
    def outputs(self) -> list[Operand]:
        return [Operand("result", self.result_shape, self.result_type)]

    @property
    def _step_type(self) -> str:
        return "i32" if self.result_type == "i32" else "f32"

    @property
    def _requantizes(self) -> bool:
        return self.result_type != self._step_type

    @property
    def _steps(self) -> tuple[str, ...]:
        return self.tail if self.result_type == "i32" else ("scale", *self.tail)

    @property
    def epilogue(self) -> Epilogue:
        element = self._step_type
        dims = [OPERAND_DIMS[name] for name in self._steps if name in OPERAND_DIMS]
        dims += [""] * self._requantizes
        writer, unused = (
            EpilogueWriter([Fused(each, element) for each in dims], element),
            iter(range(1, len(dims) + 1)),
        )
        value = write_steps(writer, self._steps, writer.convert(0, "i32", element), unused)
        if self._requantizes:
            write_rounding(writer, value, next(unused), self.result_type)
        return writer.epilogue

    @property
    def flops(self) -> int:
        return self.product.flops

    def reference(self, arrays: Sequence[Array]) -> list[Array]:
        lhs, lhs_zero, rhs, rhs_zero = (np.asarray(a, np.float64) for a in self.split(arrays))
        sums = self.product.reference([lhs - lhs_zero, rhs - rhs_zero])[0]
        fused = arrays[len(self.inputs) :]
        sums = sums.astype(np.int32) if self.result_type == "i32" else sums
        value = apply_steps(self._steps, sums, self.result_dims, fused)
        return [rounded(value, fused[-1], self.result_type) if self._requantizes else value]

    def sample_arguments(self) -> list[Array]:
        """The zero points and scales leave most results within 8 bits."""
        arrays, count = super().sample_arguments(), len(self.inputs)
        for place, each in enumerate(self.inputs):
            if each.name.endswith("zero"):
                arrays[place] = np.asarray(
                    arrays[place] % 32 + (middle_of(each.element) - 16), arrays[place].dtype
                )
        if self.result_type != "i32":
            size = 50 if self._requantizes else 1
            arrays[count] *= size / _BYTE_DEVIATION**2 / self.product.k**0.5
        if self._requantizes:
            arrays[-1] = np.array(middle_of(self.result_type) + 3, np.float32)
        return arrays

    def cases(self) -> list[Case]:
        """The first case has only the ends of each type, on which an instruction may saturate."""
        arrays = self.sample_arguments()
        ends = [
            np.where(array % 4 > 0, *np.take(range_of(each.element), [-1, 0])).astype(array.dtype)
            if each.name in ("lhs", "rhs")
            else array
            for array, each in zip(arrays, self.inputs, strict=False)
        ]
        cases = (
            self.case_of("the types' ends", ends + arrays[len(ends) :]),
            self.case_of("random integers", arrays),
        )
        return [replace(case, steps=int(self._requantizes)) for case in cases]

    def in_linalg(self, function: Function, given: Operands) -> list[Tensor]:
        lhs, lhs_zero, rhs, rhs_zero = self.split(given.tensors)
        factors = centred(function, lhs, lhs_zero, "i32"), centred(function, rhs, rhs_zero, "i32")
        sums = self.product.with_types("i32").named_op(function, *factors)
        return [after(function, sums, self.result_dims, given)]

    def numpy_rival(self) -> Callable[[], object]:
        return self.product.numpy_rival()

    @property
    def verification_bytes(self) -> int:
        return 2 * self.product.verification_bytes

    def plain(self) -> Self:
        return self.without_epilogue()._with(self.product.plain())

    def without_epilogue(self) -> Self:
        return replace(self, tail=(), result_type="f32")

    @property
    def family(self) -> Hashable:
        return self.kind, self.product.family

    @property
    def position(self) -> list[float]:
        return self.product.position
