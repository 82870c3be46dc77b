"""Pooling, over images that have their channels last."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar, Self

import numpy as np

from ..core.arrays import Array
from ..core.elements import is_float
from ..core.sizes import Polynomial, Shape, Size, crossed, highest, largest
from ..emitters import linalg
from ..emitters.builder import MINUS_INFINITY, Function, Tensor
from ..emitters.epilogue import Epilogue, EpilogueWriter, Operands, after, converted
from .base import (
    RANGE_PATTERN,
    SIZE_PATTERN,
    Fusing,
    Operand,
    Operation,
    parse_shape,
    parse_sizes_of_name,
)
from .cases import Case
from .window import (
    STEPS_OF_WINDOW,
    Window,
    padded_image,
    steps_in_name,
    window_attributes,
    windows_of,
)

_NAME = re.compile(
    f"nhwc_(?P<image>{RANGE_PATTERN}(?:x{SIZE_PATTERN}){{3}})"
    f"_(?P<kernel>{SIZE_PATTERN}x{SIZE_PATTERN}){STEPS_OF_WINDOW}_(?P<element>f32|u?i8)",
    re.ASCII,
)


@dataclass(frozen=True)
class Pool(Fusing):
    """An average counts the padding. A window of the image's size gives each channel's mean."""

    window: Window
    element: str = "f32"
    """This is the image's type. The result is f32."""

    kinds = ("max_pool2d", "avg_pool2d")
    example = "max_pool2d_nhwc_1x112x112x64_3x3_s2_p1_f32: image, window, stride, padding and type"
    suite_keys: ClassVar = {"shape": None, "filter": None, "stride": "1", "padding": "0"}
    default_suite = "mobilenet"
    dynamic_fields = ("images",)

    @classmethod
    def of(cls, window: Window, images: Size, element: str, *, takes_maximum: bool) -> Self:
        ranges = (("images", images),) if isinstance(images, Polynomial) else ()
        return cls(cls.kinds[0 if takes_maximum else 1], window, element, ranges=ranges)

    @classmethod
    def from_name(cls, kind: str, rest: str) -> Self | None:
        match = _NAME.fullmatch(rest)
        if not match or match["g"]:
            return None
        images, *image = parse_sizes_of_name(match["image"])
        fields = {"size": largest(image[:2]), "kernel": parse_shape(match["kernel"])}
        window = Window.between(
            images=highest(images), channels=image[2], **fields, **steps_in_name(match)
        )
        return cls.of(window, images, match["element"], takes_maximum=kind == cls.kinds[0])

    @classmethod
    def from_suite(cls, kind: str, values: Mapping[str, str]) -> Operation:
        return cls.parse(kind + "_nhwc_{shape}_{filter}_s{stride}_p{padding}_f32".format(**values))

    @property
    def takes_maximum(self) -> bool:
        return self.kind == self.kinds[0]

    @property
    def images(self) -> int:
        return self.window.images

    def at(self, sizes: Mapping[str, int]) -> Self:
        window = replace(self.window, images=sizes.get("images", self.images))
        return replace(self, window=window, ranges=())

    @property
    def name(self) -> str:
        sizes = map(crossed, (self.inputs[0].shape, self.window.kernel))
        return "_".join([self.kind, "nhwc", *sizes, self.window.label, self.element])

    @property
    def inputs(self) -> list[Operand]:
        shape = (self.size("images"), *self.window.size, self.window.channels)
        return [Operand("image", shape, self.element)]

    @property
    def result_shape(self) -> Shape:
        return (self.size("images"), *self.window.output, self.window.channels)

    @property
    def result_dims(self) -> str:
        return "mmmn"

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
        if self.takes_maximum:
            return [windows_of(image, self.window, -np.inf).max((3, 4))]
        return [windows_of(image, self.window).mean((3, 4))]

    def cases(self) -> list[Case]:
        """The roundings of a sum of uniform terms, in any order, stay far below this bound."""
        bound = 0 if self.takes_maximum else 2.0**-21
        return [replace(case, tolerance=bound) for case in super().cases()]

    def in_linalg(self, function: Function, given: Operands) -> list[Tensor]:
        op, start = "linalg.pooling_nhwc_sum", ""
        if self.takes_maximum:
            op, start = (
                "linalg.pooling_nhwc_max",
                function.constant("lowest", f"{MINUS_INFINITY} : f32"),
            )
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
