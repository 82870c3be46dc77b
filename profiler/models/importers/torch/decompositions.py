"""Rewriting a torch program into ops that IREE lowers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._prims_common import infer_size
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.nn.functional import gelu, layer_norm, linear, scaled_dot_product_attention

from ..workarounds import shape_by_way_of_a_vector
from . import reductions, windows
from .recurrent import WHOLE_LAYERS
from .resampling import RESAMPLING

aten = torch.ops.aten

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


def _view(tensor: Any, shape: Sequence[Any]) -> Any:
    if sum(not isinstance(size, int) for size in tensor.shape) < 2:
        return NotImplemented
    sizes = [int(n) if is_concrete_int(n) else n for n in infer_size(shape, tensor.numel())]
    own = shape_by_way_of_a_vector(tensor.shape, sizes)
    return tensor.reshape(-1).view(own) if own else NotImplemented


def _prelu(x: Any, slopes: Any) -> Any:
    """It makes no comparison, which would pass for a step function."""
    shape = [-1] + [1] * (x.ndim - 2) if x.ndim > 1 else []
    return x.clamp(min=0) + x.clamp(max=0) * slopes.view(shape)


def _roll(tensor: Any, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    if not dims:
        return _roll(tensor.flatten(), shifts, [0]).view(tensor.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % max(tensor.shape[dim], 1)
        tensor = torch.cat(tensor.tensor_split([cut], dim)[::-1], dim) if cut else tensor.clone()
    return tensor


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
    """Decompose the op that nn.TransformerEncoderLayer calls when it is not training."""
    uses_gelu, norms_first, epsilon = given[4:7]
    mask, mask_type = (*given[15:], None, None)[:2]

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


def decomposed(program: ExportedProgram, keeps_recurrences: bool) -> ExportedProgram:
    table = torch.export.default_decompositions()
    table.update(WHOLE_LAYERS if keeps_recurrences else {})
    table.update(get_decompositions(_ALSO_DECOMPOSED))
    table.update(
        {
            aten.squeeze.dims: _squeeze,
            aten.view.default: _view,
            aten.roll.default: _roll,
            aten.constant_pad_nd.default: windows.constant_pad,
            aten._transformer_encoder_layer_fwd.default: _encoder_layer,
            aten.mv.default: lambda matrix, vector: (matrix @ vector[:, None]).view(-1),
            aten.convolution.default: windows.convolution,
            aten.max_pool2d.default: windows.max_pool,
            aten.avg_pool2d.default: windows.average_pool,
            **RESAMPLING,
            aten.prelu.default: _prelu,
            aten.instance_norm.default: reductions.instance_norm,
            aten.native_group_norm.default: reductions.group_norm,
            aten.native_layer_norm.default: reductions.layer_norm,
            aten.sum.dim_IntList: reductions.staged_sum,
            **dict.fromkeys((aten.mean.default, aten.mean.dim), reductions.staged_mean),
        }
    )
    return program.run_decompositions(table)
