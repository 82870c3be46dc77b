"""Decompositions of torch's sums, means and norms."""

from collections.abc import Sequence
from math import isqrt, prod
from typing import Any

import torch

_LONGEST_SUM = 4096


def group_norm(
    tensor: Any, weight: Any, bias: Any, batch: int, _c: int, _hw: int, groups: int, epsilon: float
) -> tuple[Any, Any, Any]:
    """PyTorch's decomposition uses as_strided, which IREE turns into a table of every index."""
    result, mean, scale = _normalized(tensor.reshape(batch, groups, -1), [2], epsilon)
    result = _affine(result.view(tensor.shape), weight, bias, [-1] + [1] * (tensor.ndim - 2))
    return result.to(tensor.dtype), mean.view(batch, groups), scale.view(batch, groups)


def instance_norm(tensor: Any, weight: Any, bias: Any, *options: Any) -> Any:
    """PyTorch would make it a batch norm, whose variance IREE takes in f64."""
    mean, _, uses_own, _, epsilon, _ = options
    if mean is not None or not uses_own:
        return torch.ops.aten.instance_norm.default.decompose(tensor, weight, bias, *options)
    result = _normalized(tensor, list(range(2, tensor.ndim)), epsilon)[0]
    return _affine(result, weight, bias, [-1] + [1] * (tensor.ndim - 2)).to(tensor.dtype)


def _axes(tensor: Any, dims: Sequence[int] | None) -> list[int]:
    return sorted(dim % max(tensor.ndim, 1) for dim in dims) if dims else list(range(tensor.ndim))


def _is_long(tensor: Any, axes: Sequence[int]) -> bool:
    count = prod(tensor.shape[axis] for axis in axes) if tensor.ndim else 1
    return tensor.is_floating_point() and isinstance(count, int) and count > _LONGEST_SUM


def staged_sum(
    tensor: Any, dims: Sequence[int] | None = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    """IREE adds in order, which on millions of f32 terms is off by a few percent."""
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


def staged_mean(
    tensor: Any, dims: Sequence[int] | None = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    axes = _axes(tensor, dims)
    if not _is_long(tensor, axes):
        return NotImplemented
    wide = torch.promote_types(dtype or tensor.dtype, torch.float32)
    count = prod(tensor.shape[axis] for axis in axes)
    return (tensor.to(wide).sum(axes, keepdim) / count).to(dtype or tensor.dtype)


def layer_norm(tensor: Any, shape: Sequence[int], weight: Any, bias: Any, epsilon: float) -> Any:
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
