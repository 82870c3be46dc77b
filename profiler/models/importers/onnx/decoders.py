"""What a decoder's export says about its sizes only by their names."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from ....core.sizes import highest, is_at_most
from ....runtime.positions import TOKEN_INPUTS
from ...signature import Input, Sizes
from .writer import static_shape

_COSINES = 7
"""GroupQueryAttention takes its table of cosines at this place."""


def is_decoder(graph: ir.Graph) -> bool:
    """Tell whether a model turns tokens into logits, or has a cache."""
    names = [str(value.name) for value in (*graph.inputs, *graph.outputs)]
    has_tokens = any(name in TOKEN_INPUTS for name in names)
    return has_tokens and any(name.startswith(("logits", "past", "present")) for name in names)


def with_total_length(sizes: Sizes, graph: ir.Graph, inputs: Sequence[Input]) -> Sizes:
    """Make the length of a mask over the past and the new tokens the sum of the two.

    A single size that the user has given to it, or to a cache of fixed length, stays as it is.
    """
    lengths = {
        each.name: each.dims[1] or highest(each.shape[1]) for each in inputs if each.dims[1:]
    }
    new = next((lengths[name] for name in TOKEN_INPUTS if name in lengths), None)
    total = lengths.get("attention_mask")
    past = next((d for each in inputs for d in each.dims if "past" in d and "+" not in d), None)
    if not (new and past and isinstance(total, str) and ("total" in total or "+" in total)):
        return sizes
    if "decoder_input_ids" in lengths:  # Then the mask is the encoder's.
        return sizes
    if sizes.is_single(total) or (total in sizes.dims and sizes.is_single(past)):
        return sizes
    tables = [
        (static_shape(node.inputs[_COSINES]) or [0])[0]
        for node in graph.all_nodes()
        if node.op_type == "GroupQueryAttention" and any(node.inputs[_COSINES : _COSINES + 1])
    ]
    positions = min(filter(None, tables), default=None)
    dims = (
        sizes.dims
        if total in sizes.dims or not positions
        else {**sizes.dims, total: (0, positions)}
    )
    return replace(sizes, dims=dims, sums={total: (past, new)})


def mark_fixed_caches(graph: ir.Graph, inputs: Sequence[Input]) -> None:
    """Note each GroupQueryAttention whose cache keeps its length, while the outputs still say so.

    One that is as long as any mask keeps it too, which is how ONNX Runtime shares its buffer.
    """
    shapes = {each.name: each.shape for each in inputs}
    total = (shapes.get("attention_mask") or [None])[-1]
    for node in graph.all_nodes():
        if node.op_type != "GroupQueryAttention" or not node.outputs[1:] or not node.inputs[3]:
            continue
        past, present = node.inputs[3].shape, node.outputs[1].shape
        is_declared = past and present and past[2] == present[2] and getattr(past[2], "value", 1)
        own = shapes.get(str(node.inputs[3].name))
        if is_declared or (own and total is not None and is_at_most(total, own[2])):
            node.attributes.add(ir.AttrInt64("keeps_length", 1))
