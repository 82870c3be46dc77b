"""Squeeze-and-excite's scaling: each image's pixels times a factor for each of its channels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from ..core.arrays import Array
from ..core.sizes import Shape
from ..emitters.epilogue import Epilogue, EpilogueWriter, Fused
from .names import RANGE_PATTERN, SIZE_PATTERN, parse_sizes_of_name
from .row_operation import RowOperation


@dataclass(frozen=True)
class ChannelScale(RowOperation):
    """`rows` are an image's pixels, and `length` its channels."""

    images: int = 1

    kinds = ("channel_scale",)
    example = "channel_scale_1x3136x96_f32: images, their pixels, the channels, and the type"
    default_suite = "mobilenet"
    dynamic_fields = ("images", "rows")

    @classmethod
    def from_name(cls, kind: str, rest: str) -> Self | None:
        match = re.fullmatch(
            rf"({RANGE_PATTERN}x{RANGE_PATTERN}x{SIZE_PATTERN})_(\w+)", rest, re.ASCII
        )
        if not match:
            return None
        images, rows, length = parse_sizes_of_name(match[1])
        return cls.sized(kind, images=images, rows=rows, length=length, element=match[2])

    @property
    def result_shape(self) -> Shape:
        return self.size("images"), self.size("rows"), self.length

    @property
    def result_dims(self) -> str:
        return "bmn"

    @property
    def epilogue(self) -> Epilogue:
        writer = EpilogueWriter([Fused("bn", self.element)], self.element)
        writer.do("arith.mulf", 0, 1)
        return writer.epilogue

    @property
    def flops(self) -> int:
        return self.images * self.rows * self.length

    def reference(self, arrays: Sequence[Array]) -> list[Array]:
        return [arrays[0] * arrays[1][:, None]]
