"""Keeping PyTorch's recurrent layers whole, which it would otherwise unroll."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from iree.compiler import ir
from torch.nn.functional import linear

from ....operations.recurrence import RELU
from ...graph.ir import Module, defining_op, ops_of_functions, users_of
from ..whole_ops import write_whole

aten = torch.ops.aten
# Where each of ONNX's gates is among PyTorch's.
_GATE_ORDER = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2], "rnn": [0]}
_LIBRARY = torch.library.Library("dispatch_profiler", "DEF")
_LIBRARY.define(
    "recurrence(Tensor shares, Tensor weights, Tensor? bias, Tensor state, Tensor? memory,"
    " str form) -> (Tensor, Tensor, Tensor)"
)


@torch.library.register_fake("dispatch_profiler::recurrence")  # type: ignore[untyped-decorator]
def _results(shares: Any, weights: Any, bias: Any, state: Any, *_: Any) -> tuple[Any, Any, Any]:
    result = shares.new_empty(*shares.shape[:3], weights.shape[2])
    return result, state.new_empty(state.shape), state.new_empty(state.shape)


def _layers(
    kind: str, variant: str, x: Any, first: Any, parameters: Sequence[Any], *options: Any
) -> Any:
    has_biases, count, dropout, is_training, is_bidirectional, is_batch_first = options
    ways, own = 1 + is_bidirectional, 4 if has_biases else 2
    has_projections = len(parameters) != count * ways * own
    if has_projections or (dropout and is_training) or x.dtype != torch.float32:
        return NotImplemented

    def stacked(layer: int, place: int) -> Any:
        """Join one parameter of each direction, with the gates in ONNX's order."""
        order = _GATE_ORDER[kind]
        parts = (parameters[(layer * ways + way) * own + place] for way in range(ways))
        return torch.stack([torch.cat([p.chunk(len(order))[i] for i in order]) for p in parts])

    form = f"{kind} {'bidirectional' if is_bidirectional else 'forward'} {variant}"
    x, lasts = x.transpose(0, 1) if is_batch_first else x, []
    for layer in range(count):
        weights, late = stacked(layer, 1), None
        biases = stacked(layer, 3) if has_biases else weights.new_zeros(weights.shape[:2])
        if kind == "gru":  # The last gate's bias is reset along with the state's product.
            *early, late = biases.chunk(3, 1)
            biases = torch.cat([*early, torch.zeros_like(late)], 1)
        total = (stacked(layer, 2) + biases).flatten() if has_biases else None
        shares = linear(x, stacked(layer, 0).flatten(0, 1), total).unflatten(2, (ways, -1))
        states = [s[layer * ways :][:ways] for s in (first if kind == "lstm" else [first])]
        state, memory = [*states, None][:2]
        result, *last = torch.ops.dispatch_profiler.recurrence(
            shares, weights, late, state, memory, form
        )
        x = result.flatten(2)
        lasts.append(last[: len(states)])
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.cat, zip(*lasts, strict=True))


def _or_unrolled(op: Any, kind: str, variant: str, *arguments: Any) -> Any:
    results = _layers(kind, variant, *arguments)
    return op.decompose(*arguments) if results is NotImplemented else results


WHOLE_LAYERS: dict[Any, Callable[..., Any]] = {
    op: partial(_or_unrolled, op, kind, variant)
    for op, kind, variant in (
        (aten.lstm.input, "lstm", ""),
        (aten.gru.input, "gru", ""),
        (aten.rnn_tanh.input, "rnn", ""),
        (aten.rnn_relu.input, "rnn", RELU),
    )
}
"""Decompositions into a product and a recurrence for each layer."""


def write_recurrences(module: Module) -> None:
    """Replace the ops that those decompositions left in an imported module."""
    for op in ops_of_functions(module):
        if op.name != "torch.operator" or "profiler.recurrence" not in op.attributes["name"].value:
            continue
        *given, text = op.operands
        form = defining_op(text).attributes["value"].value.split()
        operands = [each for each in given if str(each.type) != "!torch.none"]
        results = list(op.results)[: 3 if form[0] == "lstm" else 2]
        with module.context, op.location, ir.InsertionPoint(op):
            for old, new in zip(results, write_whole(module, form, operands, results), strict=True):
                old.replace_all_uses_with(new)
        assert not any(map(users_of, op.results))
        op.erase()
