"""The geometry of a window that slides over an image."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.errors import ProfilerError
from ..core.sizes import Shape, Size, crossed, largest
from ..emitters import linalg
from ..emitters.builder import Function, Tensor
from .base import SIZE_PATTERN, parse_shape

Pair = tuple[int, int]
_PAIR = f"{SIZE_PATTERN}(?:x{SIZE_PATTERN})?"
# A transposed convolution may add to its result, and so crop a negative number of pixels.
_MARGINS = f"-?{SIZE_PATTERN}(?:x-?{SIZE_PATTERN}){{0,3}}"
STEPS_OF_WINDOW = (
    f"(?:_s(?P<s>{_PAIR}))?(?:_p(?P<p>{_MARGINS}))?(?:_d(?P<d>{_PAIR}))?"
    f"(?:_g(?P<g>{SIZE_PATTERN}))?"
)


@dataclass(frozen=True)
class Window:
    """Pairs are (height, width). `padding` is the zeros before, and after unless that is given."""

    images: int
    size: Pair
    channels: int
    kernel: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    uneven: Pair = (0, 0)
    """There is this much more padding after than before."""
    groups: int = 1
    spread: Pair = (1, 1)
    """A transposed convolution sets the image's pixels this far apart, with zeros between."""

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

    @classmethod
    def between(cls, before: Sequence[int], after: Sequence[int], **fields: Any) -> "Window":
        uneven = after[0] - before[0], after[1] - before[1]
        return cls(padding=(before[0], before[1]), uneven=uneven, **fields)

    @property
    def after(self) -> Pair:
        return self.padding[0] + self.uneven[0], self.padding[1] + self.uneven[1]

    @property
    def padded(self) -> Pair:
        height, width = (
            self.padding[i] + (self.size[i] - 1) * self.spread[i] + 1 + self.after[i]
            for i in (0, 1)
        )
        return height, width

    @property
    def span(self) -> Pair:
        """One window covers this many pixels."""
        height, width = ((self.kernel[i] - 1) * self.dilation[i] + 1 for i in (0, 1))
        return height, width

    @property
    def output(self) -> Pair:
        height, width = ((self.padded[i] - self.span[i]) // self.stride[i] + 1 for i in (0, 1))
        return height, width

    @property
    def pixels(self) -> int:
        """Count the result's pixels, in all images."""
        return self.images * self.output[0] * self.output[1]

    @property
    def depth(self) -> int:
        """Count the terms of each sum."""
        return self.kernel[0] * self.kernel[1] * self.channels // self.groups

    @property
    def run(self) -> int:
        """Count the terms that lie side by side in a padded NHWC image."""
        if self.groups > 1 or self.dilation[1] > 1:
            return self.channels // self.groups
        return self.channels * self.kernel[1]

    @property
    def is_padded(self) -> bool:
        return self.padded != self.size

    @property
    def label(self) -> str:
        return window_label(self.stride, (*self.padding, *self.after), self.dilation)


def window_label(stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]) -> str:
    """Write the stride, padding and dilation, each with as few numbers as say it."""

    def shortest(values: Sequence[int]) -> str:
        half = len(values) // 2
        return (
            shortest(values[:half]) if half and values[:half] == values[half:] else crossed(values)
        )

    parts = zip("spd", (stride, padding, dilation), strict=True)
    return "_".join(key + shortest(tuple(values)) for key, values in parts if values)


def steps_in_name(match: re.Match[str], rank: int = 2) -> dict[str, tuple[int, ...]]:
    """Read the stride, the padding before and after, and the dilation, as `rank` numbers each."""

    def numbers(key: str, default: str, count: int) -> tuple[int, ...]:
        values = parse_shape(match[key] or default)
        if count % len(values):
            raise ProfilerError(f"{key}{match[key]} has the wrong number of sizes.")
        return values * (count // len(values))

    padding = numbers("p", "0", 2 * rank)
    return {
        "stride": numbers("s", "1", rank),
        "before": padding[:rank],
        "after": padding[rank:],
        "dilation": numbers("d", "1", rank),
    }


def image_shape(layout: str, images: Size, size: Sequence[int], channels: int) -> Shape:
    return (images, channels, *size) if layout == "nchw" else (images, *size, channels)


def windows_of(image: Array, window: Window, fill: float = 0) -> Array:
    """View an NHWC image's windows as [image, row, column, kernel row, kernel column, channel]."""
    (top, left), (height, width) = window.padding, window.padded
    (bottom, right), (down, across) = window.after, window.spread
    padded = np.full((len(image), height, width, window.channels), fill, image.dtype)
    padded[:, top : height - bottom : down, left : width - right : across] = image
    (sh, sw), (dh, dw) = window.stride, window.dilation
    views = np.lib.stride_tricks.sliding_window_view(padded, window.span, axis=(1, 2))
    return views[:, ::sh, ::sw, :, ::dh, ::dw].transpose(0, 1, 2, 4, 5, 3)


def padded_image(
    function: Function, image: Tensor, window: Window, layout: str = "nhwc", fill: str = ""
) -> Tensor:
    before, after = (largest(image_shape(layout, 0, m, 0)) for m in (window.padding, window.after))
    if window.spread == (1, 1):
        image = linalg.surround(function, image, before, after, fill)
    else:
        shape = image_shape(layout, image.shape[0], window.padded, window.channels)
        steps = largest(image_shape(layout, 1, window.spread, 1))
        image = linalg.insert(function, image, function.zeros(shape, image.element), before, steps)
    # IREE removes a loop of one step, and then takes the window's size from the image's.
    read = [window.span[i] if window.output[i] == 1 else window.padded[i] for i in (0, 1)]
    return linalg.crop(function, image, image_shape(layout, image.shape[0], read, window.channels))


def window_attributes(window: Window) -> list[str]:
    steps = {"dilations": window.dilation, "strides": window.stride}
    return [f"{key} = dense<{list(pair)}> : vector<2xi64>" for key, pair in steps.items()]
