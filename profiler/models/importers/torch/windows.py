"""Decompositions of torch's convolutions, pools and padding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import torch

from ...graph.ir import Module, defining_op
from ..convolution import write_grouped_convolution
from ..workarounds import WindowAxis, spread_image, with_margins
from .own_ops import LIBRARY, integer_of, own_ops

aten = torch.ops.aten
LIBRARY.define(
    "grouped_convolution(Tensor x, Tensor filters, int groups, int[] strides, int[] dilations)"
    " -> Tensor"
)


@torch.library.register_fake("dispatch_profiler::grouped_convolution")  # type: ignore[untyped-decorator]
def _result(x: Any, filters: Any, groups: int, strides: Any, dilations: Any) -> Any:
    axes = _axes(x, x.ndim - 2, filters.shape[2:], strides, dilations, [0])
    return x.new_empty(
        x.shape[0], filters.shape[0], *((a.size - a.span) // a.stride + 1 for a in axes)
    )


@dataclass(frozen=True)
class _TorchOps:
    fill: float = 0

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
        cells = image.reshape(*image.shape[:2], *(n for axis in axes for n in (axis.size, 1)))
        shape = (*image.shape[:2], *(axis.size * axis.stride for axis in axes))
        spread = spread_image(_TorchOps(), cells, axes, lambda padded: padded.reshape(shape))
        flipped = filters.flatten(0, 1).unsqueeze(1).flip(list(range(2, image.ndim)))
        plain = ([1] * count, zeros, dilation, False, zeros, groups)
        return aten.convolution(spread, flipped, bias, *plain)
    if is_transposed:
        return NotImplemented
    if (part := _read_part(image, axes)) is not None:
        return aten.convolution(part, filters, bias, stride, zeros, *window[2:])
    is_dynamic = not all(isinstance(size, int) for size in image.shape[2:])
    is_depthwise = tuple(filters.shape[:2]) == (groups, 1)
    if groups == 1 or not (count == 3 or (is_dynamic and not is_depthwise)):
        return NotImplemented
    margins, wide = [axis.before for axis in axes], torch.promote_types(image.dtype, torch.float32)
    padded = with_margins(_TorchOps(), image.to(wide), margins, margins)
    steps = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    result = torch.ops.dispatch_profiler.grouped_convolution(
        padded, filters.to(wide), groups, *steps
    )
    return (result if bias is None else result + bias.view(-1, *[1] * count)).to(image.dtype)


def write_grouped_convolutions(module: Module) -> None:
    """Replace the ops that `convolution` left in an imported module."""
    for op in own_ops(module, "grouped_convolution"):
        image, filters, groups, *lists = op.operands
        strides, dilations = (list(map(integer_of, defining_op(each).operands)) for each in lists)
        result = write_grouped_convolution(
            [image, filters], integer_of(groups), strides, dilations, op.result
        )
        op.result.replace_all_uses_with(result)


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
