"""Resampling an image along its axes, by tables that say which pixels each new one is made of."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar, Self, TypeVar

import numpy as np

from ..core.arrays import Array
from ..core.errors import ProfilerError
from ..core.sizes import Polynomial, Shape, Size, crossed, largest
from ..emitters.builder import Function, Tensor
from ..emitters.epilogue import Operands, after
from ..emitters.interpolation import interpolated
from .base import IMAGE_AXES, Operand, Operation
from .cases import Case
from .fusing import Fusing
from .names import RANGE_PATTERN, SHAPE_PATTERN, SIZE_PATTERN, parse_shape, parse_sizes_of_name

MOST_TAPS = 64
"""A new pixel is made of at most so many old ones."""
_NAME = re.compile(
    f"(?P<image>(?:{RANGE_PATTERN}x){{2,4}}{SIZE_PATTERN})_(?P<new>{SHAPE_PATTERN})"
    f"_t(?P<taps>{SIZE_PATTERN}(?:x{SIZE_PATTERN}){{0,2}})_f32",
    re.ASCII,
)
_Table = TypeVar("_Table")


@dataclass(frozen=True)
class Resize(Fusing):
    """The image has its channels last. Each axis has a table of indices, [tap, new pixel], and
    with several taps one of weights. An index outside the image means its nearest pixel."""

    image: tuple[int, ...]
    new_size: tuple[int, ...]
    taps: tuple[int, ...]
    """An axis with no taps stays as it is."""

    kinds = ("resize",)
    example = (
        "resize_1x32x32x64_64x64_t2_f32: an image with its channels last, its new size, the taps "
        "along each axis (1 for nearest, 2 for linear and 4 for cubic), and the type"
    )
    suite_keys: ClassVar = {"shape": None, "size": None, "taps": "2"}
    default_suite = "vision"
    dynamic_fields = ("images", *IMAGE_AXES, *(f"new_{name}" for name in IMAGE_AXES))

    def __post_init__(self) -> None:
        if not len(self.image) - 2 == len(self.new_size) == len(self.taps):
            raise ProfilerError("a resize needs a new size and taps for each axis of its image.")
        if not any(self.taps) or prod(filter(None, self.taps)) > MOST_TAPS:
            raise ProfilerError(f"a resize has 1 to {MOST_TAPS} taps, over all its axes.")
        super().__post_init__()

    @classmethod
    def of(cls, image: Shape, new_size: Shape, taps: Sequence[int]) -> Self:
        new = zip(new_size, taps, strict=False)
        sizes = zip(
            _names(len(image) - 2), (*image[:-1], *(n if t else 1 for n, t in new)), strict=False
        )
        ranges = tuple((name, size) for name, size in sizes if isinstance(size, Polynomial))
        return cls(cls.kinds[0], largest(image), largest(new_size), tuple(taps), ranges=ranges)

    @classmethod
    def from_name(cls, kind: str, rest: str) -> Self | None:
        if not (match := _NAME.fullmatch(rest)):
            return None
        image, new_size = (tuple(parse_sizes_of_name(match[key])) for key in ("image", "new"))
        taps = parse_shape(match["taps"])
        taps = taps if taps[1:] else taps * len(new_size)
        axes = zip(image[1:], new_size, taps, strict=False)
        if any(not count and crossed([old]) != crossed([new]) for old, new, count in axes):
            raise ProfilerError("an axis that has no taps keeps its size.")
        return cls.of(image, new_size, taps)

    @classmethod
    def from_suite(cls, kind: str, values: Mapping[str, str]) -> Operation:
        return cls.parse(kind + "_{shape}_{size}_t{taps}_f32".format(**values))

    def _shapes(self, sizes: Mapping[str, Size]) -> tuple[Shape, Shape]:
        rank, tops = len(self.taps), (*self.image[:-1], *self.new_size)
        found = list(map(sizes.get, _names(rank), tops))
        axes = zip(found[1:], found[1 + rank :], self.taps, strict=False)
        new_size = tuple(new if count else old for old, new, count in axes)
        return (*found[: 1 + rank], self.image[-1]), new_size

    def at(self, sizes: Mapping[str, int]) -> Self:
        return self.of(*self._shapes(sizes), self.taps)

    @property
    def image_shape(self) -> Shape:
        return self._shapes(dict(self.ranges))[0]

    @property
    def result_shape(self) -> Shape:
        image, new_size = self._shapes(dict(self.ranges))
        return image[0], *new_size, image[-1]

    @property
    def result_dims(self) -> str:
        return "m" * (1 + len(self.taps)) + "n"

    @property
    def name(self) -> str:
        taps = crossed(self.taps if len(set(self.taps)) > 1 else self.taps[:1])
        return f"resize_{crossed(self.image_shape)}_{crossed(self.result_shape[1:-1])}_t{taps}_f32"

    @property
    def inputs(self) -> list[Operand]:
        found = [Operand("image", self.image_shape, "f32")]
        for shape in zip(self.taps, self.result_shape[1:], strict=False):
            tables = Operand("indices", shape, "i64"), Operand("weights", shape, "f32")
            found += tables[: min(shape[0], 2)]
        return found

    def by_axis(self, arguments: Sequence[_Table]) -> Iterator[Sequence[_Table]]:
        """Yield each axis's tables, from all the arguments."""
        start = 1
        for count in self.taps:
            yield arguments[start : (start := start + min(count, 2))]

    @property
    def outputs(self) -> list[Operand]:
        return [Operand("result", self.result_shape, "f32")]

    @property
    def flops(self) -> int:
        return self.outputs[0].count * (2 * prod(filter(None, self.taps)) - 1)

    def reference(self, arrays: Sequence[Array]) -> list[Array]:
        x = arrays[0]
        for axis, tables in enumerate(self.by_axis(arrays), 1):
            if tables:
                x = x.take(tables[0].clip(0, x.shape[axis] - 1), axis)
                for weights in tables[1:]:
                    x = x * weights.reshape(*weights.shape, *[1] * (x.ndim - axis - 2))
                x = x.sum(axis)
        return [x]

    def sample_arguments(self) -> list[Array]:
        """The taps move evenly through the image, and hang over its ends."""
        arrays = super().sample_arguments()
        for old, tables in zip(self.image[1:], self.by_axis(arrays), strict=False):
            for indices in tables[:1]:
                taps, new = indices.shape
                indices[:] = np.arange(new) * old // new + np.arange(taps)[:, None] - taps // 2
        return arrays

    def cases(self) -> list[Case]:
        return [replace(case, tolerance=1e-6) for case in super().cases()]

    def in_linalg(self, function: Function, given: Operands) -> list[Tensor]:
        x = given.lhs
        for axis, tables in enumerate(self.by_axis(given.tensors), 1):
            x = interpolated(function, x, axis, *tables) if tables else x
        return [after(function, x, self.result_dims, given)]

    @property
    def family(self) -> Hashable:
        return self.kind, self.taps


def _names(rank: int) -> list[str]:
    return ["images", *IMAGE_AXES[-rank:], *(f"new_{name}" for name in IMAGE_AXES[-rank:])]
