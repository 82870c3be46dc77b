"""Computing in wider types, as PyTorch does. IREE would take torch's unsigned bytes for signed
ones, and would accumulate halves in their own type."""

from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_WIDER = {torch.uint8: torch.int32, torch.float16: torch.float32, torch.bfloat16: torch.float32}
_ORDERING = (aten.sort, aten.topk, aten.max_pool2d_with_indices, aten.mm)
_ACCUMULATING = (
    *(aten.sum, aten.mean, aten.var, aten.prod, aten.cumsum, aten._softmax),
    *(aten.avg_pool2d, aten.avg_pool3d, aten._adaptive_avg_pool2d, aten.native_layer_norm),
)


def with_wider_types(program: ExportedProgram) -> ExportedProgram:
    """Each such op gets its operands widened, and its results are narrowed again."""
    table = {}
    for node in program.graph.nodes:
        dtypes = _dtypes([each.meta.get("val") for each in node.all_input_nodes])
        if node.target is aten._to_copy.default and torch.uint8 in _dtypes(node.meta.get("val")):
            table[node.target] = _cast
        elif any(_is_widened(node.target, dtype) for dtype in dtypes):
            table[node.target] = partial(_widened, node.target)
    return program.run_decompositions(table) if table else program


def _is_widened(op: Any, dtype: Any) -> bool:
    if not isinstance(op, torch._ops.OpOverload) or dtype not in _WIDER:
        return False
    if op.overloadpacket in _ACCUMULATING:
        return True
    is_tagged = bool({torch.Tag.pointwise, torch.Tag.reduction} & set(op.tags))
    computes = (is_tagged and op != aten.clone.default) or op.overloadpacket in _ORDERING
    return dtype == torch.uint8 and computes


def _dtypes(values: Any) -> list[Any]:
    return [each.dtype for each in tree_leaves(values) if torch.is_tensor(each)]


def _widened(op: Any, *arguments: Any, **keywords: Any) -> Any:
    def wide(x: Any) -> Any:
        return x.to(_WIDER[x.dtype]) if _is_widened(op, x.dtype) else x

    if not any(_is_widened(op, dtype) for dtype in _dtypes(arguments)):
        return NotImplemented
    with disable_proxy_modes_tracing():
        dtypes = iter(_dtypes(op(*arguments, **keywords)))
    if keywords.get("dtype") in _WIDER:
        keywords["dtype"] = _WIDER[keywords["dtype"]]
    results = op(*tree_map_only(torch.Tensor, wide, arguments), **keywords)
    return tree_map_only(torch.Tensor, lambda x: x.to(next(dtypes)), results)


def _cast(x: Any, *, dtype: Any = None, **_: Any) -> Any:
    return x.int().byte() if dtype == torch.uint8 and x.is_floating_point() else NotImplemented
