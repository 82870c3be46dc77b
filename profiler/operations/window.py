"""The geometry of a window that slides over an image."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal, Self, cast

import numpy as np

from ..core.arrays import Array
from ..core.errors import ProfilerError
from ..core.sizes import (
    Polynomial,
    Shape,
    Size,
    count_of,
    crossed,
    floor_divided,
    highest,
    largest,
    lowest,
    variables_of,
)
from ..emitters import linalg
from ..emitters.builder import Function, Tensor
from .base import IMAGE_AXES, Operation
from .names import SIZE_PATTERN, parse_shape

Steps = tuple[int, ...]
BORDERS = ("reflect", "edge", "wrap")
"""Padding may repeat the image's own pixels, as `numpy.pad` does in these modes."""
_STEPS = f"{SIZE_PATTERN}(?:x{SIZE_PATTERN}){{0,2}}"
# A transposed convolution may add to its result, and so crop a negative number of pixels.
_MARGINS = f"-?{SIZE_PATTERN}(?:x-?{SIZE_PATTERN}){{0,5}}"
STEPS_OF_WINDOW = (
    f"(?:_s(?P<s>{_STEPS}))?(?:_p(?P<p>{_MARGINS}))?(?:_d(?P<d>{_STEPS}))?"
    f"(?:_g(?P<g>{SIZE_PATTERN}))?"
)


@dataclass(frozen=True)
class Window:
    """Tuples are (height, width), or (planes, height, width). `padding` is the zeros before, and
    after unless that is given. Where a size is a range, this has its highest."""

    images: int
    size: Steps
    channels: int
    kernel: Steps
    stride: Steps = (1, 1)
    padding: Steps = (0, 0)
    dilation: Steps = (1, 1)
    uneven: Steps = (0, 0)
    """There is this much more padding after than before."""
    groups: int = 1
    spread: Steps = (1, 1)
    """A transposed convolution sets the image's pixels this far apart, with zeros between."""
    border: str = ""
    """One of `BORDERS` takes the place of the padding's zeros."""

    def __post_init__(self) -> None:
        counts = (self.images, *self.size, self.channels, *self.kernel, self.groups, *self.spread)
        if min(*counts, *self.stride, *self.dilation) < 1 or min(*self.padding, *self.after) < 0:
            raise ProfilerError("a convolution's sizes, stride and dilation must be positive.")
        if self.channels % self.groups:
            raise ProfilerError(f"{self.channels} channels do not make {self.groups} groups.")
        if min(self.output) < 1:
            raise ProfilerError(
                f"a {crossed(self.kernel)} filter with dilation {crossed(self.dilation)} does not "
                f"fit in a padded image of {crossed(self.padded)}. Use more padding or a larger "
                "image."
            )
        margins = zip(map(max, self.padding, self.after), self.size, strict=True)
        if self.border in ("reflect", "wrap") and any(margin >= size for margin, size in margins):
            raise ProfilerError(f"to {self.border} an image, it must be larger than its padding.")

    @classmethod
    def between(cls, before: Sequence[int], after: Sequence[int], **fields: Any) -> "Window":
        uneven = tuple(end - start for start, end in zip(before, after, strict=True))
        ones: dict[str, Any] = dict.fromkeys(("stride", "dilation", "spread"), (1,) * len(before))
        return cls(padding=tuple(before), uneven=uneven, **ones | fields)

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def after(self) -> Steps:
        return tuple(map(sum, zip(self.padding, self.uneven, strict=True)))

    def padded_from(self, size: Shape) -> Shape:
        axes = zip(self.padding, size, self.spread, self.after, strict=True)
        return tuple(before + (own - 1) * gap + 1 + after for before, own, gap, after in axes)

    def output_from(self, size: Shape) -> Shape:
        axes = zip(self.padded_from(size), self.span, self.stride, strict=True)
        return tuple(floor_divided(padded - span, stride) + 1 for padded, span, stride in axes)

    @property
    def padded(self) -> Steps:
        return largest(self.padded_from(self.size))

    @property
    def span(self) -> Steps:
        """One window covers this many pixels."""
        return tuple((n - 1) * gap + 1 for n, gap in zip(self.kernel, self.dilation, strict=True))

    @property
    def output(self) -> Steps:
        return largest(self.output_from(self.size))

    @property
    def pixels(self) -> int:
        """Count the result's pixels, in all images."""
        return self.images * prod(self.output)

    @property
    def depth(self) -> int:
        """Count the terms of each sum."""
        return prod(self.kernel) * self.channels // self.groups

    @property
    def run(self) -> int:
        """Count the terms that lie side by side in a padded NHWC image."""
        if self.groups > 1 or self.dilation[-1] > 1:
            return self.channels // self.groups
        return self.channels * self.kernel[-1]

    @property
    def is_padded(self) -> bool:
        return self.padded != self.size

    @property
    def is_spread(self) -> bool:
        return max(self.spread) > 1

    @property
    def label(self) -> str:
        return window_label(self.stride, (*self.padding, *self.after), self.dilation)


@dataclass(frozen=True)
class Sliding:
    """A window over images whose number and size may be known only at run time."""

    window: Window
    images: Size
    size: Shape

    @classmethod
    def of(cls, window: Window, operation: Operation) -> Self:
        ranges, names = dict(operation.ranges), IMAGE_AXES[-window.rank :]
        size = tuple(ranges.get(name, top) for name, top in zip(names, window.size, strict=True))
        return cls(window, ranges.get("images", window.images), size)

    @classmethod
    def over(cls, images: Size, size: Sequence[Size], **fields: Any) -> Self:
        """The fields are those of `Window.between`. The window has to fit the smallest image."""
        window = Window.between(images=highest(images), size=largest(size), **fields)
        replace(window, size=tuple(map(lowest, size)))
        return cls(window, images, tuple(size))

    @property
    def _sizes(self) -> dict[str, Size]:
        names = ("images", *IMAGE_AXES[-self.window.rank :])
        return dict(zip(names, (self.images, *self.size), strict=True))

    @property
    def ranges(self) -> tuple[tuple[str, Polynomial], ...]:
        return tuple((key, n) for key, n in self._sizes.items() if isinstance(n, Polynomial))

    def at(self, sizes: Mapping[str, int]) -> Window:
        images, *size = (sizes.get(name, highest(own)) for name, own in self._sizes.items())
        return replace(self.window, images=images, size=tuple(size))

    @property
    def is_dynamic(self) -> bool:
        """Tell whether the size of an image is."""
        return bool(variables_of(self.size))

    @property
    def padded(self) -> Shape:
        return self.window.padded_from(self.size)

    @property
    def output(self) -> Shape:
        return self.window.output_from(self.size)

    @property
    def pixels(self) -> Size:
        return count_of([self.images, *self.output])

    @property
    def planar(self) -> "Sliding":
        """See each plane of a volume's result as that of an image, whose pixels have the channels
        of all the planes that the window covers, group by group."""
        window = self.window
        if window.rank == 2:
            return self
        return Sliding.over(
            self.images * self.output[0],
            self.size[1:],
            before=window.padding[1:],
            after=window.after[1:],
            channels=window.kernel[0] * window.channels,
            groups=window.groups,
            border=window.border,
            **{key: getattr(window, key)[1:] for key in ("kernel", "stride", "dilation", "spread")},
        )


def window_label(stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]) -> str:
    """Write the stride, padding and dilation, each with as few numbers as say it."""

    def shortest(values: Sequence[int]) -> str:
        half = len(values) // 2
        is_repeated = half and values[:half] == values[half:]
        return crossed(values[: 1 if len(set(values)) == 1 else half if is_repeated else None])

    parts = zip("spd", (stride, padding, dilation), strict=True)
    return "_".join(key + shortest(tuple(values)) for key, values in parts if values)


def steps_in_name(match: re.Match[str], rank: int = 2) -> dict[str, tuple[int, ...]]:
    """Read the stride, the padding before and after, and the dilation, as `rank` numbers each."""

    def numbers(key: str, default: str, count: int) -> tuple[int, ...]:
        values = parse_shape(match[key] or default)
        if len(values) not in (1, rank, count):
            raise ProfilerError(f"{key}{match[key]} has the wrong number of sizes.")
        return values * (count // len(values))

    padding = numbers("p", "0", 2 * rank)
    return {
        "stride": numbers("s", "1", rank),
        "before": padding[:rank],
        "after": padding[rank:],
        "dilation": numbers("d", "1", rank),
    }


def image_shape(layout: str, images: Size, size: Sequence[Size], channels: int) -> Shape:
    return (images, channels, *size) if layout == "nchw" else (images, *size, channels)


def windows_of(image: Array, window: Window, fill: float = 0) -> Array:
    """View the windows of images with their channels last, as [image, *pixel, *tap, channel]."""
    axes, rank = range(1, 1 + window.rank), window.rank
    if window.border:
        margins = [(0, 0), *zip(window.padding, window.after, strict=True), (0, 0)]
        padded = np.pad(image, margins, cast(Literal["reflect", "edge", "wrap"], window.border))
    else:
        padded = np.full((len(image), *window.padded, window.channels), fill, image.dtype)
        ends = (size - after for size, after in zip(window.padded, window.after, strict=True))
        padded[:, *map(slice, window.padding, ends, window.spread)] = image
    views = np.lib.stride_tricks.sliding_window_view(padded, window.span, tuple(axes))
    steps = [slice(None, None, step) for step in (1, *window.stride, 1, *window.dilation)]
    return np.moveaxis(views[tuple(steps)], 1 + rank, -1)


def repeated_pixels(border: str, size: Size, before: int, after: int) -> list[list[Size]]:
    """List the pixels along an axis that the padding before it repeats, and those after it."""
    firsts, lasts = range(before, 0, -1), range(after)
    if border == "reflect":
        return [list(firsts), [size - 2 - n for n in lasts]]
    if border == "wrap":
        return [[size - n for n in firsts], list(lasts)]
    return [[0] * before, [size - 1] * after]


def _with_border(function: Function, image: Tensor, window: Window, first_axis: int) -> Tensor:
    for axis, margins in enumerate(zip(window.padding, window.after, strict=True), first_axis):
        shape, later = list(image.shape), [0] * (len(image.shape) - axis - 1)
        ends, shape[axis] = repeated_pixels(window.border, shape[axis], *margins), 1
        before, after = (
            [linalg.crop(function, image, tuple(shape), [*[0] * axis, at, *later]) for at in end]
            for end in ends
        )
        if before or after:
            image = linalg.concatenate(function, [*before, image, *after], axis)
    return image


def padded_image(
    function: Function, image: Tensor, window: Window, layout: str = "nhwc", fill: str = ""
) -> Tensor:
    before, after = (largest(image_shape(layout, 0, m, 0)) for m in (window.padding, window.after))
    first_axis, images = 2 if layout == "nchw" else 1, image.shape[0]
    padded = window.padded_from(image.shape[first_axis : first_axis + window.rank])
    if window.border:
        image = _with_border(function, image, window, first_axis)
    elif not window.is_spread:
        image = linalg.surround(function, image, before, after, fill)
    else:
        shape = image_shape(layout, images, padded, window.channels)
        steps = largest(image_shape(layout, 1, window.spread, 1))
        image = linalg.insert(function, image, function.zeros(shape, image.element), before, steps)
    # IREE removes a loop of one step, and then takes the window's size from the image's.
    axes = zip(window.span, window.output, padded, strict=True)
    read = [span if steps == 1 else size for span, steps, size in axes]
    return linalg.crop(function, image, image_shape(layout, images, read, window.channels))


def window_attributes(window: Window) -> list[str]:
    steps, kind = {"dilations": window.dilation, "strides": window.stride}, f"{window.rank}xi64"
    return [f"{key} = dense<{list(own)}> : vector<{kind}>" for key, own in steps.items()]


def window_indices(window: Window) -> tuple[str, str, list[str]]:
    """Name the loops over the result's pixels and over the taps, and the pixel that they read."""
    pixels, taps = "dhw"[-window.rank :], "qrs"[-window.rank :]
    axes = zip(pixels, window.stride, taps, window.dilation, strict=True)
    return pixels, taps, [f"{at} * {stride} + {tap} * {gap}" for at, stride, tap, gap in axes]
