"""Decompositions of torch's convolutions, pools and padding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import torch

from ..workarounds import WindowAxis, spread_image, with_margins

aten = torch.ops.aten


@dataclass(frozen=True)
class _TorchOps:
    fill: float = 0

    def reshape(self, x: Any, *shape: int) -> Any:
        return x.reshape(shape)

    def pad(self, x: Any, before: Sequence[int], after: Sequence[int]) -> Any:
        margins = [n for pair in zip(before[::-1], after[::-1], strict=True) for n in pair]
        return aten.constant_pad_nd(x, margins, self.fill)

    def crop(self, x: Any, before: Sequence[int], after: Sequence[int]) -> Any:
        return x[..., *map(slice, before, [-n or None for n in after])]


def _axes(image: Any, count: int, *window: Sequence[int]) -> list[WindowAxis]:
    """`window` is the kernel, stride, dilation and padding. One number stands for all axes."""
    kernel, stride, dilation, padding = (list(each) * (count // len(each)) for each in window)
    return list(map(WindowAxis, image.shape[-count:], kernel, stride, dilation, padding, padding))


def _read_part(image: Any, axes: Sequence[WindowAxis], fill: float = 0) -> Any:
    """Return the padded image cut to what the window reads, or None if it needs no cut."""
    after = [axis.after_read for axis in axes]
    if after == [axis.after for axis in axes]:
        return None
    return with_margins(_TorchOps(fill), image, [axis.before for axis in axes], after)


def convolution(image: Any, filters: Any, bias: Any, *window: Any) -> Any:
    stride, padding, dilation, is_transposed, extra, groups = window
    count = image.ndim - 2
    axes, zeros = _axes(image, count, filters.shape[2:], stride, dilation, padding), [0] * count
    if is_transposed and filters.shape[0] == groups > 1:
        axes = [replace(a, after=a.after - n) for a, n in zip(axes, extra * count, strict=False)]
        spread = spread_image(_TorchOps(), image, groups, axes)
        flipped = filters.flatten(0, 1).unsqueeze(1).flip(list(range(2, image.ndim)))
        plain = ([1] * count, zeros, dilation, False, zeros, groups)
        return aten.convolution(spread, flipped, bias, *plain)
    if is_transposed or (part := _read_part(image, axes)) is None:
        return NotImplemented
    return aten.convolution(part, filters, bias, stride, zeros, *window[2:])


def constant_pad(tensor: Any, margins: Sequence[int], fill: float = 0) -> Any:
    if not all(isinstance(each, int) for each in margins) or min(margins, default=0) >= 0:
        return NotImplemented
    return with_margins(_TorchOps(fill), tensor, margins[-2::-2], margins[::-2])


def max_pool(
    image: Any,
    sizes: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    ceil_mode: bool = False,
) -> Any:
    stride = stride or sizes
    if image.is_floating_point() and not ceil_mode:
        part = _read_part(image, _axes(image, 2, sizes, stride, dilation, padding), -inf)
        if part is not None:
            image, padding = part, (0, 0)
    return aten.max_pool2d_with_indices(image, sizes, stride, padding, dilation, ceil_mode)[0]


def average_pool(
    image: Any,
    sizes: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0, 0),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    if ceil_mode or (any(padding) and not count_include_pad):
        return NotImplemented
    part = _read_part(image, _axes(image, 2, sizes, stride or sizes, (1, 1), padding))
    if part is None:
        return NotImplemented
    return aten.avg_pool2d(part, sizes, stride, divisor_override=divisor_override)
