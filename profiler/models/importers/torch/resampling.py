"""Decompositions of torch's upsampling, and of padding that repeats an image's own pixels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ...graph.ir import Module
from ..interpolation import write_interpolation
from .own_ops import LIBRARY, integer_of, own_ops

aten = torch.ops.aten
_CUBIC_A = -0.75
LIBRARY.define("interpolate(Tensor x, Tensor indices, Tensor? weights, int axis) -> Tensor")


@torch.library.register_fake("dispatch_profiler::interpolate")  # type: ignore[untyped-decorator]
def _result(x: Any, indices: Any, weights: Any, axis: int) -> Any:
    return x.new_empty(*x.shape[:axis], indices.shape[1], *x.shape[axis + 1 :])


def _scaled(size: Any, scale: float) -> Any:
    """A dynamic size stays an integer, where the scale is a simple fraction."""
    top, bottom = float(scale).as_integer_ratio()
    return size * top // bottom if bottom <= 1024 else torch.sym_int(size * scale)


def _sources(
    mode: str, old: Any, new: Any, scale: float | None, aligns_corners: bool, dtype: Any
) -> Any:
    """Return where along the old axis each pixel of the new one lies."""
    pixels = torch.arange(new).to(dtype)
    old, new = (torch.full((), size, dtype=dtype) for size in (old, new))
    if aligns_corners:
        return pixels * ((old - 1) / (new - 1).clamp(min=1))
    ratio = torch.full((), 1 / scale, dtype=dtype) if scale else old / new
    if mode.startswith("nearest"):
        return (pixels + 0.5 if mode == "nearest_exact" else pixels) * ratio
    centred = (pixels + 0.5) * ratio - 0.5
    return torch.where(old == new, pixels, centred.clamp(min=0)) if mode == "linear" else centred


def _upsample(mode: str, x: Any, sizes: Sequence[Any] | None, *options: Any) -> Any:
    """The options are whether to align corners, except in the nearest modes, and the scales."""
    aligns_corners, *scales = (False, *options) if mode.startswith("nearest") else options
    if len(scales) == 1 and isinstance(scales[0], Sequence):
        scales = list(scales[0])
    scales += [None] * (x.ndim - 2 - len(scales))
    dtype, wide = x.dtype, torch.promote_types(x.dtype, torch.float32)
    for axis, scale in enumerate(scales, 2):
        new = sizes[axis - 2] if sizes else _scaled(x.shape[axis], scale)
        places = _sources(mode, x.shape[axis], new, scale, aligns_corners, wide)[None]
        pixels, weights = places.floor(), None
        if not mode.startswith("nearest"):
            radius = 1 if mode == "linear" else 2
            pixels = pixels + torch.arange(1 - radius, radius + 1).to(wide)[:, None]
            d, x = (pixels - places).abs(), x.to(wide)
            near = (d * (_CUBIC_A + 2) - (_CUBIC_A + 3)) * d * d + 1
            far = (((d - 5) * d + 8) * d - 4) * _CUBIC_A
            weights = 1 - d if mode == "linear" else torch.where(d <= 1, near, far)
        x = torch.ops.dispatch_profiler.interpolate(x, pixels.long(), weights, axis)
    return (x if dtype.is_floating_point or weights is None else x.round().clamp(0, 255)).to(dtype)


def _pad(reflects: bool, x: Any, margins: Sequence[Any]) -> Any:
    """Negative margins crop what the others have padded."""
    pairs = list(zip(margins[-2::-2], margins[::-2], strict=True))
    for axis, (before, after) in enumerate(pairs, x.ndim - len(pairs)):
        if reflects:
            torch._check(x.shape[axis] > max(before, after))
        last, parts = x.shape[axis] - 1, [x]
        if before > 0:
            parts.insert(0, _slices(x, axis, torch.arange(before, 0, -1) * int(reflects)))
        if after > 0:
            parts.append(_slices(x, axis, torch.arange(1, after + 1) * -int(reflects) + last))
        x = torch.cat(parts, axis) if parts[1:] else x
        if min(before, after) < 0:
            x = aten.slice(x, axis, max(-before, 0), after if after < 0 else None)
    return x.clone()


def _slices(x: Any, axis: int, places: Any) -> Any:
    return torch.ops.dispatch_profiler.interpolate(x, places[None], None, axis)


_UPSAMPLING = {
    "nearest": "upsample_nearest1d upsample_nearest2d upsample_nearest3d",
    "nearest_exact": " ".join(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)),
    "linear": "upsample_linear1d upsample_bilinear2d upsample_trilinear3d",
    "cubic": "upsample_bicubic2d",
}
RESAMPLING: dict[Any, Callable[..., Any]] = {
    getattr(getattr(aten, name), overload): partial(_upsample, mode)
    for mode, names in _UPSAMPLING.items()
    for name in names.split()
    for overload in ("vec", "default")
} | {
    getattr(aten, f"{way}_pad{rank}d").default: partial(_pad, way == "reflection")
    for way in ("reflection", "replication")
    for rank in (1, 2, 3)
}


def write_interpolations(module: Module) -> None:
    """Replace the ops that those decompositions left in an imported module."""
    for op in own_ops(module, "interpolate"):
        *given, axis = op.operands
        operands = [each for each in given if str(each.type) != "!torch.none"]
        op.result.replace_all_uses_with(write_interpolation(operands, integer_of(axis), op.result))
