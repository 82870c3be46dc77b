"""Arithmetic on torch's unsigned bytes, which IREE would take for signed ones."""

from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_ALSO_COMPUTING = (aten.cumsum, aten.sort, aten.topk, aten.max_pool2d_with_indices, aten.mm)


def with_wide_bytes(program: ExportedProgram) -> ExportedProgram:
    """Each op that computes with bytes gets them as i32, and its result is narrowed again."""
    nodes = [node for node in program.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    if not any(torch.uint8 in _dtypes(node.meta.get("val")) for node in program.graph.nodes):
        return program
    table = {
        node.target: partial(_widened, node.target) for node in nodes if _computes(node.target)
    }
    return program.run_decompositions(table | {aten._to_copy.default: _cast})


def _computes(op: Any) -> bool:
    is_tagged = {torch.Tag.pointwise, torch.Tag.reduction} & set(op.tags)
    return (bool(is_tagged) and op != aten.clone.default) or op.overloadpacket in _ALSO_COMPUTING


def _dtypes(values: Any) -> list[Any]:
    return [each.dtype for each in tree_leaves(values) if torch.is_tensor(each)]


def _widened(op: Any, *arguments: Any, **keywords: Any) -> Any:
    if torch.uint8 not in _dtypes(arguments):
        return NotImplemented
    with disable_proxy_modes_tracing():
        dtypes = iter(_dtypes(op(*arguments, **keywords)))
    wide = tree_map_only(
        torch.Tensor, lambda x: x.int() if x.dtype == torch.uint8 else x, arguments
    )
    return tree_map_only(torch.Tensor, lambda x: x.to(next(dtypes)), op(*wide, **keywords))


def _cast(x: Any, *, dtype: Any = None, **_: Any) -> Any:
    return x.int().byte() if dtype == torch.uint8 and x.is_floating_point() else NotImplemented
