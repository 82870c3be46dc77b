"""What is computed over all the pixels of each channel: group norms, sums and maxima."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import numpy as np

from ..core.arrays import Array
from ..core.errors import ProfilerError
from ..core.sizes import Shape, crossed
from ..emitters import linalg
from ..emitters.builder import MINUS_INFINITY, Function, Tensor
from ..emitters.epilogue import Epilogue, Operands, after, elementwise
from .base import Operand, Operation
from .cases import Case
from .epilogues import STEPS_PATTERN, apply_steps, check_steps, epilogue_of
from .fusing import Fusing
from .names import RANGE_PATTERN, SIZE_PATTERN, parse_sizes_of_name

_SHAPE = f"(?P<shape>{RANGE_PATTERN}x{RANGE_PATTERN}x{SIZE_PATTERN})"
_EPSILON = 1e-5


@dataclass(frozen=True)
class ChannelStatistic(Fusing):
    """The images have their channels last, and their pixels in one dimension."""

    images: int
    pixels: int
    channels: int

    default_suite = "vision"
    dynamic_fields = ("images", "pixels")

    @property
    def image_shape(self) -> Shape:
        return self.size("images"), self.size("pixels"), self.channels

    @property
    def inputs(self) -> list[Operand]:
        return [Operand("image", self.image_shape, "f32")]

    @property
    def outputs(self) -> list[Operand]:
        return [Operand("result", self.result_shape, "f32")]


def _sizes(match: re.Match[str]) -> dict[str, object]:
    names = "images", "pixels", "channels"
    return dict(zip(names, parse_sizes_of_name(match["shape"]), strict=True))


@dataclass(frozen=True)
class GlobalPool(ChannelStatistic):
    kinds = ("channel_sum", "channel_max")
    example = "channel_sum_1x49..400x256_f32: images, their pixels, the channels, and the type"

    @classmethod
    def from_name(cls, kind: str, rest: str) -> Self | None:
        match = re.fullmatch(f"{_SHAPE}_f32", rest, re.ASCII)
        return cls.sized(kind, **_sizes(match)) if match else None

    @property
    def name(self) -> str:
        return f"{self.kind}_{crossed(self.image_shape)}_f32"

    @property
    def takes_maximum(self) -> bool:
        return self.kind == self.kinds[1]

    @property
    def result_shape(self) -> Shape:
        return self.size("images"), self.channels

    @property
    def result_dims(self) -> str:
        return "mn"

    @property
    def flops(self) -> int:
        return self.inputs[0].count

    def reference(self, arrays: Sequence[Array]) -> list[Array]:
        return [arrays[0].max(1) if self.takes_maximum else arrays[0].sum(1)]

    def cases(self) -> list[Case]:
        """A sum that is taken in order rounds by about this much."""
        bound = 0 if self.takes_maximum else 2.0**-23 * self.pixels
        return [replace(case, tolerance=bound) for case in super().cases()]

    def in_linalg(self, function: Function, given: Operands) -> list[Tensor]:
        start = function.constant("lowest", f"{MINUS_INFINITY} : f32") if self.takes_maximum else ""
        op = "arith.maximumf" if self.takes_maximum else "arith.addf"
        return [after(function, linalg.reduce(function, given.lhs, 1, op, start), "mn", given)]


@dataclass(frozen=True)
class GroupNorm(ChannelStatistic):
    """Each group of an image's channels gets a mean of 0 and a variance of 1, before the steps of
    `tail`. An instance norm has a group for each channel."""

    groups: int
    tail: tuple[str, ...] = ()
    epsilon: float = _EPSILON
    """A model's own is not part of the name."""

    kinds = ("group_norm",)
    example = (
        "group_norm_1x4096x64_g32_f32_scale_bias_silu: images, their pixels, the channels, the "
        "groups, the type, and fused steps"
    )
    suite_keys: ClassVar = {"shape": None, "groups": None}

    def __post_init__(self) -> None:
        if self.groups < 1 or self.channels % self.groups:
            raise ProfilerError(f"{self.channels} channels do not make {self.groups} groups.")
        check_steps(self.tail, "f32")
        super().__post_init__()

    @classmethod
    def from_name(cls, kind: str, rest: str) -> Self | None:
        match = re.fullmatch(f"{_SHAPE}_g(?P<g>{SIZE_PATTERN})_f32{STEPS_PATTERN}", rest, re.ASCII)
        if not match:
            return None
        tail = tuple(match["steps"].split("_")[1:])
        return cls.sized(kind, **_sizes(match), groups=int(match["g"]), tail=tail)

    @classmethod
    def from_suite(cls, kind: str, values: Mapping[str, str]) -> Operation:
        return cls.parse(kind + "_{shape}_g{groups}_f32_scale_bias".format(**values))

    @property
    def name(self) -> str:
        return "_".join([self.kind, crossed(self.image_shape), f"g{self.groups}_f32", *self.tail])

    @property
    def result_shape(self) -> Shape:
        return self.image_shape

    @property
    def result_dims(self) -> str:
        return "bmn"

    @property
    def epilogue(self) -> Epilogue:
        return epilogue_of(self.tail, "f32")

    @property
    def flops(self) -> int:
        return 5 * self.inputs[0].count

    def reference(self, arrays: Sequence[Array]) -> list[Array]:
        x = arrays[0].reshape(*arrays[0].shape[:2], self.groups, -1)
        x = x - x.mean((1, 3), keepdims=True)
        x = x / np.sqrt((x * x).mean((1, 3), keepdims=True) + self.epsilon)
        return [apply_steps(self.tail, x.reshape(arrays[0].shape), "bmn", arrays[1:])]

    def cases(self) -> list[Case]:
        """The second case is off centre, which ruins a variance that is taken without the mean.
        A group of few elements can have almost none, which magnifies the mean's rounding."""
        x, *rest = self.sample_arguments()
        terms = self.pixels * self.channels // self.groups
        relative = 2e-5 + 1e-3 / terms**2 + 1e-8 * terms
        given = {"random inputs": x, "shifted channels": x + 3}
        return [replace(self.case_of(k, [v, *rest]), relative=relative) for k, v in given.items()]

    def in_linalg(self, function: Function, given: Operands) -> list[Tensor]:
        images, pixels, channels = self.image_shape
        shape = images, pixels, self.groups, self.channels // self.groups
        x, whole, by_group = linalg.reshape(function, given.lhs, shape), range(4), (0, 2)
        count = function.index(pixels * shape[-1])
        count = function.value("count", f"arith.index_cast {count} : index to i64")
        count = function.value("count", f"arith.sitofp {count} : i64 to f32")
        epsilon = function.constant("epsilon", f"{self.epsilon:.9e} : f32")

        def op(name: str, *operands: str) -> str:
            return function.value("t", f"{name} {', '.join(operands)} : f32")

        def with_sums(x: Tensor, terms: Tensor, body: Callable[[str, str], str]) -> Tensor:
            sums = linalg.reduce(
                function, linalg.reduce(function, terms, 3, "arith.addf"), 1, "arith.addf"
            )
            inputs = [(x, whole), (sums, by_group)]
            return elementwise(
                function, inputs, shape, "f32", lambda v: body(v[0], op("arith.divf", v[1], count))
            )

        def scaled(value: str, variance: str) -> str:
            return op("arith.mulf", value, op("math.rsqrt", op("arith.addf", variance, epsilon)))

        x = with_sums(x, x, partial(op, "arith.subf"))
        squares = elementwise(
            function, [(x, whole)], shape, "f32", lambda v: op("arith.mulf", *v * 2)
        )
        result = linalg.reshape(function, with_sums(x, squares, scaled), (images, pixels, channels))
        return [after(function, result, "bmn", given)]

    def canonical(self) -> Self:
        return replace(super().canonical(), epsilon=_EPSILON)

    def plain(self) -> Self:
        return replace(self, tail=())

    def without_epilogue(self) -> Self:
        return self.plain()
