"""Arithmetic on torch's unsigned bytes, which IREE would take for signed ones."""

from typing import Any

import torch
from torch.fx import map_arg

aten = torch.ops.aten
_ALSO_COMPUTING = (aten.cumsum, aten.sort, aten.topk, aten.max_pool2d_with_indices, aten.mm)


def widen_bytes(graph: Any) -> None:
    """Each op that computes with bytes gets them as i32, and its result is narrowed again."""
    for node in list(graph.nodes):
        if not isinstance(node.target, torch._ops.OpOverload):
            continue
        if node.target == aten._to_copy.default:
            narrows = _dtype(node) == torch.uint8 and _dtype(node.args[0]).is_floating_point
            widened = [node.args[0]] if narrows else []
        else:
            widened = [each for each in node.all_input_nodes if _dtype(each) == torch.uint8]
            widened = widened if _computes(node.target) else []
        if not widened:
            continue
        with graph.inserting_before(node):
            for operand in widened:
                node.replace_input_with(operand, _cast(operand, torch.int32))
        arguments, keywords = map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
        value = node.target(*arguments, **keywords)
        if torch.is_tensor(value):
            _keep_type(node, value)
            continue
        node.meta["val"] = value
        for item in list(node.users):
            _keep_type(item, value[item.args[1]])


def _computes(op: Any) -> bool:
    is_tagged = {torch.Tag.pointwise, torch.Tag.reduction} & set(op.tags)
    return (bool(is_tagged) and op != aten.clone.default) or op.overloadpacket in _ALSO_COMPUTING


def _dtype(node: Any) -> Any:
    return getattr(node.meta.get("val"), "dtype", None)


def _cast(node: Any, dtype: Any) -> Any:
    cast = node.graph.call_function(aten._to_copy.default, (node,), {"dtype": dtype})
    cast.meta["val"] = node.meta["val"].to(dtype)
    return cast


def _keep_type(node: Any, value: Any) -> None:
    """The node now gives that value, and its users still get the type that it had."""
    dtype, users = _dtype(node), list(node.users)
    node.meta["val"] = value
    node.meta.pop("tensor_meta", None)
    if value.dtype != dtype:
        with node.graph.inserting_after(node):
            narrowed = _cast(node, dtype)
        for user in users:
            user.replace_input_with(node, narrowed)
