"""Computing a language model's head for the last position alone."""

from typing import Any

import torch

from ...model import not_logits

_ALIKE_AT_EACH_POSITION = ("linear", "to", "tanh", "mul", "div")


def keep_last_logits(module: Any, place: int, name: str) -> None:
    """Take the last position as early as the ops before that result treat each on its own."""
    reader = module.graph.output_node()
    value = [each for each in reader.args[0] if each is not None][place]
    if value.meta["val"].ndim != 3:
        raise not_logits(name)
    while _readers(value) == [reader] and _is_by_position(value):
        reader, value = value, value.args[0]
    with module.graph.inserting_before(reader):
        last = module.graph.call_function(torch.ops.aten.select.int, (value, 1, -1))
        kept = module.graph.call_function(torch.ops.aten.unsqueeze.default, (last, 1))
    reader.replace_input_with(value, kept)
    module.recompile()


def _readers(node: Any) -> list[Any]:
    return [user for user in node.users if "assert" not in str(user.target)]


def _is_by_position(node: Any) -> bool:
    op = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
    if op not in _ALIKE_AT_EACH_POSITION:
        return False
    return all(each.op == "get_attr" for each in node.all_input_nodes[1:]) and (
        op == "linear" or len(node.all_input_nodes) == 1
    )
