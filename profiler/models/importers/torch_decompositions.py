"""Rewriting a torch program into ops that IREE lowers."""

from collections.abc import Sequence
from functools import partial
from math import inf, isqrt, prod
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.export import ExportedProgram
from torch.nn.functional import gelu, layer_norm, linear, pad, scaled_dot_product_attention

aten = torch.ops.aten
_LONGEST_SUM = 4096

# Core ATen keeps these, and IREE lowers them wrongly, slowly or not at all.
_ALSO_DECOMPOSED = [
    aten._log_softmax,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit_no_training,
    aten.linalg_vector_norm,
]


def _squeeze(tensor: Any, dims: Sequence[int]) -> Any:
    axes = {dim % max(tensor.ndim, 1) for dim in dims}
    return tensor.view(
        [size for axis, size in enumerate(tensor.shape) if size != 1 or axis not in axes]
    )


def _roll(tensor: Any, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    if not dims:
        return _roll(tensor.flatten(), shifts, [0]).view(tensor.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % max(tensor.shape[dim], 1)
        tensor = torch.cat(tensor.tensor_split([cut], dim)[::-1], dim) if cut else tensor.clone()
    return tensor


def _read_part(image: Any, *window: Sequence[int], fill: float = 0) -> Any:
    """The padded image, cut to what a window's only step reads; None if it needs no cut.

    IREE fails where one step of a stride leaves a part of the image unread. `window` is its sizes,
    stride, padding and dilation.
    """
    count = max(map(len, window))
    sizes, stride, padding, dilation = (list(each) * (count // len(each)) for each in window)
    padded = [size + 2 * margin for size, margin in zip(image.shape[-count:], padding, strict=True)]
    spans = [(size - 1) * gap + 1 for size, gap in zip(sizes, dilation, strict=True)]
    kept = [
        span if 0 < size - span < step else size
        for size, span, step in zip(padded, spans, stride, strict=True)
    ]
    if kept == padded:
        return None
    pads = [margin for margin in reversed(padding) for _ in range(2)]
    return pad(image, pads, value=fill)[..., *map(slice, kept)]


def _convolution(image: Any, filters: Any, bias: Any, *window: Any) -> Any:
    is_transposed, groups = window[3], window[5]
    if is_transposed and filters.shape[0] == groups > 1:
        return _over_spread_image(image, filters, bias, *window[:3], window[4])
    part = None if is_transposed else _read_part(image, filters.shape[2:], *window[:3])
    if part is None:
        return NotImplemented
    return aten.convolution(part, filters, bias, window[0], [0] * (image.ndim - 2), *window[2:])


def _over_spread_image(image: Any, filters: Any, bias: Any, *window: Sequence[int]) -> Any:
    """IREE fails on a depthwise transposed convolution. It is a plain one over pixels with zeros
    between them. `window` is its stride, padding, dilation and output padding."""
    count, margins = image.ndim - 2, list[int]()
    strides, padding, gaps, extra = (list(each) * (count // len(each)) for each in window)
    for axis in range(count):
        zeros = [0, 0] * (count - 1 - axis) + [0, strides[axis] - 1]
        image = pad(image.unsqueeze(axis + 3), zeros).flatten(axis + 2, axis + 3)
        reach = (filters.shape[axis + 2] - 1) * gaps[axis] - padding[axis]
        margins = [reach, reach + extra[axis] - strides[axis] + 1, *margins]
    flipped = filters.flatten(0, 1).unsqueeze(1).flip(list(range(2, count + 2)))
    ones, none = [1] * count, [0] * count
    return aten.convolution(
        pad(image, margins), flipped, bias, ones, none, gaps, False, none, filters.shape[0]
    )


def _pad(tensor: Any, margins: Sequence[int], fill: float = 0) -> Any:
    """IREE fails on negative margins."""
    if not all(isinstance(each, int) for each in margins) or min(margins, default=0) >= 0:
        return NotImplemented
    padded = pad(tensor, [max(each, 0) for each in margins], value=fill)
    crops = zip(margins[-2::-2], margins[::-2], strict=True)
    return padded[..., *(slice(max(-first, 0), min(last, 0) or None) for first, last in crops)]


def _max_pool(
    image: Any,
    sizes: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    ceil_mode: bool = False,
) -> Any:
    stride, pool = stride or sizes, aten.max_pool2d_with_indices
    if image.is_floating_point() and not ceil_mode:
        part = _read_part(image, [sizes[0], sizes[-1]], stride, padding, dilation, fill=-inf)
        image, padding = (image, padding) if part is None else (part, (0, 0))
    return pool(image, sizes, stride, padding, dilation, ceil_mode)[0]


def _average_pool(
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
    part = _read_part(image, sizes, stride or sizes, padding, (1, 1))
    if part is None:
        return NotImplemented
    return aten.avg_pool2d(part, sizes, stride, divisor_override=divisor_override)


def _group_norm(
    tensor: Any, weight: Any, bias: Any, batch: int, _c: int, _hw: int, groups: int, epsilon: float
) -> tuple[Any, Any, Any]:
    """PyTorch's own uses as_strided, which IREE turns into a constant with every index in it."""
    result, mean, scale = _normalized(tensor.reshape(batch, groups, -1), [2], epsilon)
    result = _affine(result.view(tensor.shape), weight, bias, [-1] + [1] * (tensor.ndim - 2))
    return result.to(tensor.dtype), mean.view(batch, groups), scale.view(batch, groups)


def _axes(tensor: Any, dims: Sequence[int] | None) -> list[int]:
    return sorted(dim % max(tensor.ndim, 1) for dim in dims) if dims else list(range(tensor.ndim))


def _is_long(tensor: Any, axes: Sequence[int]) -> bool:
    count = prod(tensor.shape[axis] for axis in axes) if tensor.ndim else 1
    return tensor.is_floating_point() and isinstance(count, int) and count > _LONGEST_SUM


def _sum(
    tensor: Any, dims: Sequence[int] | None = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    """In stages. IREE adds in order, which on millions of f32 terms is off by a few percent."""
    axes = _axes(tensor, dims)
    if not _is_long(tensor, axes):
        return NotImplemented
    size = tensor.shape[axes[-1]]
    parts = next((n for n in range(isqrt(size), 1, -1) if size % n == 0), 1)
    if len(axes) == 1 and parts == 1:
        return NotImplemented
    total = tensor.to(dtype or tensor.dtype)
    result_type, total = total.dtype, total.to(torch.promote_types(total.dtype, torch.float32))
    if len(axes) == 1:
        total = total.unflatten(axes[0], (parts, -1)).sum(axes[0] + 1)
    for axis in reversed(axes):
        total = total.sum(axis, keepdim)
    return total.to(result_type)


def _mean(
    tensor: Any, dims: Sequence[int] | None = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    axes = _axes(tensor, dims)
    if not _is_long(tensor, axes):
        return NotImplemented
    wide = torch.promote_types(dtype or tensor.dtype, torch.float32)
    count = prod(tensor.shape[axis] for axis in axes)
    return (tensor.to(wide).sum(axes, keepdim) / count).to(dtype or tensor.dtype)


def _layer_norm(tensor: Any, shape: Sequence[int], weight: Any, bias: Any, epsilon: float) -> Any:
    axes = list(range(tensor.ndim - len(shape), tensor.ndim))
    if not _is_long(tensor, axes):
        return NotImplemented
    result, mean, scale = _normalized(tensor, axes, epsilon)
    return _affine(result, weight, bias, shape).to(tensor.dtype), mean, scale


def _normalized(tensor: Any, axes: Sequence[int], epsilon: float) -> tuple[Any, Any, Any]:
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    mean = wide.mean(axes, keepdim=True)
    centred = wide - mean
    scale = torch.rsqrt((centred * centred).mean(axes, keepdim=True) + epsilon)
    return centred * scale, mean.to(tensor.dtype), scale.to(tensor.dtype)


def _affine(tensor: Any, weight: Any, bias: Any, shape: Sequence[int]) -> Any:
    tensor = tensor if weight is None else tensor * weight.view(shape)
    return tensor if bias is None else tensor + bias.view(shape)


def _self_attention(
    x: Any, heads: int, weights: Sequence[Any], mask: Any, mask_type: int | None
) -> Any:
    """A mask hides what is not zero in it. Type 1 has a row for each sequence of the batch."""
    projected = linear(x, *weights[:2]).unflatten(-1, (3, heads, -1))
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == 1 else mask) == 0
    mixed = scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4).unbind(), mask)
    return linear(mixed.transpose(1, 2).flatten(2), *weights[2:])


def _encoder_layer(x: Any, width: int, heads: int, *given: Any) -> Any:
    """What nn.TransformerEncoderLayer calls when it is not training."""
    (uses_gelu, norms_first, epsilon), (mask, mask_type) = given[4:7], (*given[15:], None, None)[:2]

    def feed_forward(x: Any) -> Any:
        hidden = linear(x, *given[11:13])
        return linear(gelu(hidden) if uses_gelu else hidden.relu(), *given[13:15])

    attend = partial(
        _self_attention, heads=heads, weights=given[:4], mask=mask, mask_type=mask_type
    )
    for part, (weight, bias) in ((attend, given[7:9]), (feed_forward, given[9:11])):
        norm = partial(layer_norm, normalized_shape=[width], weight=weight, bias=bias, eps=epsilon)
        x = x + part(norm(x)) if norms_first else norm(x + part(x))
    return x


def decomposed(program: ExportedProgram) -> ExportedProgram:
    table = torch.export.default_decompositions()
    table.update(get_decompositions(_ALSO_DECOMPOSED))
    table.update(
        {
            aten.squeeze.dims: _squeeze,
            aten.roll.default: _roll,
            aten.constant_pad_nd.default: _pad,
            aten._transformer_encoder_layer_fwd.default: _encoder_layer,
            aten.mv.default: lambda matrix, vector: (matrix @ vector[:, None]).view(-1),
            aten.convolution.default: _convolution,
            aten.max_pool2d.default: _max_pool,
            aten.avg_pool2d.default: _average_pool,
            aten.native_group_norm.default: _group_norm,
            aten.native_layer_norm.default: _layer_norm,
            aten.sum.dim_IntList: _sum,
            **dict.fromkeys((aten.mean.default, aten.mean.dim), _mean),
        }
    )
    return program.run_decompositions(table)
