"""Pooling, over images that have their channels last."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar, Self

import numpy as np

from ..core.arrays import Array
from ..core.elements import is_float
from ..core.sizes import Shape, crossed
from ..emitters import linalg
from ..emitters.builder import MINUS_INFINITY, Function, Tensor
from ..emitters.epilogue import Epilogue, EpilogueWriter, Operands, after, converted
from .base import IMAGE_AXES, Operand, Operation
from .cases import Case
from .fusing import Fusing
from .names import RANGE_PATTERN, SIZE_PATTERN, parse_shape, parse_sizes_of_name
from .window import (
    STEPS_OF_WINDOW,
    Sliding,
    Window,
    padded_image,
    steps_in_name,
    window_attributes,
    windows_of,
)

_NAME = re.compile(
    f"(?P<layout>nd?hwc)_(?P<image>{RANGE_PATTERN}(?:x{RANGE_PATTERN}){{2,3}}x{SIZE_PATTERN})"
    f"_(?P<kernel>{SIZE_PATTERN}(?:x{SIZE_PATTERN}){{1,2}}){STEPS_OF_WINDOW}"
    "_(?P<element>f32|u?i8)",
    re.ASCII,
)


def _layout_of(kind: str) -> str:
    return "ndhwc" if kind.endswith("3d") else "nhwc"


@dataclass(frozen=True)
class Pool(Fusing):
    """An average counts the padding. A window of the image's size gives each channel's mean."""

    window: Window
    element: str = "f32"
    """This is the image's type. The result is f32."""

    kinds = ("max_pool2d", "avg_pool2d", "max_pool3d", "avg_pool3d")
    example = (
        "max_pool2d_nhwc_1x112x112x64_3x3_s2_p1_f32 or max_pool3d_ndhwc_1x8x32x32x16_2x2x2_s2_f32: "
        "image, window, stride, padding and type"
    )
    suite_keys: ClassVar = {"shape": None, "filter": None, "stride": "1", "padding": "0"}
    default_suite = "mobilenet,vision"
    dynamic_fields = ("images", *IMAGE_AXES)

    @classmethod
    def of(cls, sliding: Sliding, element: str, *, takes_maximum: bool) -> Self:
        kind = f"{'max' if takes_maximum else 'avg'}_pool{sliding.window.rank}d"
        return cls(kind, sliding.window, element, ranges=sliding.ranges)

    @classmethod
    def from_name(cls, kind: str, rest: str) -> Self | None:
        match, rank = _NAME.fullmatch(rest), int(kind[-2])
        if not match or match["g"] or match["layout"] != _layout_of(kind):
            return None
        images, *size, channels = parse_sizes_of_name(match["image"])
        fields = {"kernel": parse_shape(match["kernel"]), **steps_in_name(match, rank)}
        if (len(size), len(fields["kernel"])) != (rank, rank):
            return None
        sliding = Sliding.over(images, size, channels=channels, **fields)
        return cls.of(sliding, match["element"], takes_maximum=kind.startswith("max"))

    @classmethod
    def from_suite(cls, kind: str, values: Mapping[str, str]) -> Operation:
        rest = "{shape}_{filter}_s{stride}_p{padding}_f32".format(**values)
        return cls.parse(f"{kind}_{_layout_of(kind)}_{rest}")

    @property
    def takes_maximum(self) -> bool:
        return self.kind.startswith("max")

    @property
    def images(self) -> int:
        return self.window.images

    @property
    def sliding(self) -> Sliding:
        return Sliding.of(self.window, self)

    def at(self, sizes: Mapping[str, int]) -> Self:
        return replace(self, window=self.sliding.at(sizes), ranges=())

    @property
    def name(self) -> str:
        sizes = map(crossed, (self.inputs[0].shape, self.window.kernel))
        return "_".join([self.kind, _layout_of(self.kind), *sizes, self.window.label, self.element])

    @property
    def inputs(self) -> list[Operand]:
        shape = (self.size("images"), *self.sliding.size, self.window.channels)
        return [Operand("image", shape, self.element)]

    @property
    def result_shape(self) -> Shape:
        return (self.size("images"), *self.sliding.output, self.window.channels)

    @property
    def result_dims(self) -> str:
        return "m" * (1 + self.window.rank) + "n"

    @property
    def outputs(self) -> list[Operand]:
        return [Operand("result", self.result_shape, "f32")]

    @property
    def epilogue(self) -> Epilogue:
        """An average is a sum that is then divided."""
        writer = EpilogueWriter((), "f32")
        if not self.takes_maximum:
            writer.do("arith.divf", 0, writer.number(prod(self.window.kernel)))
        return writer.epilogue

    @property
    def flops(self) -> int:
        return self.window.pixels * self.window.depth

    def reference(self, arrays: Sequence[Array]) -> list[Array]:
        image = arrays[0] if is_float(self.element) else arrays[0].astype(np.float32)
        taps = tuple(range(-1 - self.window.rank, -1))
        if self.takes_maximum:
            return [windows_of(image, self.window, -np.inf).max(taps)]
        return [windows_of(image, self.window).mean(taps)]

    def cases(self) -> list[Case]:
        """The roundings of a sum of uniform terms, in any order, stay far below this bound."""
        bound = 0 if self.takes_maximum else 2.0**-21
        return [replace(case, tolerance=bound) for case in super().cases()]

    def in_linalg(self, function: Function, given: Operands) -> list[Tensor]:
        op = f"linalg.pooling_{_layout_of(self.kind)}_{'max' if self.takes_maximum else 'sum'}"
        start = function.constant("lowest", f"{MINUS_INFINITY} : f32") if self.takes_maximum else ""
        image = padded_image(
            function, converted(function, given.lhs, "f32"), self.window, fill=start
        )
        kernel, out = (
            function.empty(self.window.kernel, "f32"),
            function.filled(self.result_shape, "f32", start),
        )
        pooled = linalg.named(function, op, image, kernel, out, window_attributes(self.window))
        return [after(function, pooled, self.result_dims, given)]

    @property
    def family(self) -> Hashable:
        return self.kind, self.window.kernel, self.window.stride
