"""From a dispatch to MLIR: a program of its own, or a piece for a model."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..backends.registry import backend_of
from ..core.program import PREPARE, PREPARED, Program
from ..core.target import Target
from ..emitters import linalg
from ..emitters.builder import Function, Tensor
from ..emitters.epilogue import Epilogue, Operands
from ..operations.base import Operand
from .base import check_config, recipe_of
from .config import Dispatch

KEEP_F64 = "--iree-input-demote-f64-to-f32=false"


def flags_for(dispatch: Dispatch, target: Target) -> list[str]:
    check_config(dispatch, target)
    return recipe_of(dispatch.config).flags(dispatch.config, target)


def holds_under(dispatch: Dispatch, target: Target, flags: Sequence[str]) -> bool:
    """Whether a config gives the code that was timed when a model is built with `flags`."""
    modes = backend_of(target).stock_flags(target)
    met = [mode for mode, own in modes.items() if set(own) <= set(flags)]
    return set(flags_for(dispatch, target)) <= set(flags) and recipe_of(dispatch.config).holds_in(
        dispatch.config, met[-1]
    )


def program_for(dispatch: Dispatch, target: Target, symbol: str | None = None) -> Program:
    """A function that takes the operands in their ordinary layout and returns the results.

    Where constants are prepared, it calls one function that prepares them and one that is timed.
    """
    operation, symbol = dispatch.operation, symbol or dispatch.name
    flags = flags_for(dispatch, target)
    if any(each.element == "f64" for each in operation.inputs):
        flags.append(KEEP_F64)
    places = [place for place, each in enumerate(operation.inputs) if each.is_constant]
    function = Function(symbol, sets_weights_apart=bool(places))
    arguments = _arguments(function, operation.arguments)
    results = _apply(function, dispatch, target, operation.epilogue, arguments)
    parts, preparation = [function.definition(symbol, arguments, results)], ""
    if places and function.weights.defined:
        parts = _with_preparation(function, arguments, slice(places[0], places[-1] + 1), results)
        preparation = hashlib.sha256(function.weights.text(0).encode()).hexdigest()[:16]
    mlir = "\n".join([*parts, *function.executables]) + "\n"
    repeats = backend_of(target).repeats(operation.flops, operation.bytes)
    return Program(mlir, symbol, tuple(flags), tuple(function.evidence), repeats, preparation)


def _with_preparation(
    function: Function, arguments: list[Tensor], constants: slice, results: list[Tensor]
) -> list[str]:
    """What the first function returns takes the constants' place among the second's arguments."""
    symbol, raw = function.symbol, arguments[constants]
    used = set(re.findall(r"%\w+", function.text(0)))
    prepared = [each for each in (*function.weights.defined, *raw) if each.name in used]

    def in_their_place(tensors: list[Tensor]) -> list[Tensor]:
        return [*arguments[: constants.start], *tensors, *arguments[constants.stop :]]

    whole = Function(symbol)
    ready = whole.call(symbol + PREPARE, raw, prepared)
    returned = whole.call(symbol + PREPARED, in_their_place(ready), results)
    return [
        whole.definition(symbol, arguments, returned),
        function.weights.definition(symbol + PREPARE, raw, prepared),
        function.definition(symbol + PREPARED, in_their_place(prepared), results),
    ]


@dataclass(frozen=True)
class View:
    """How a model holds an operand: it is to be transposed by `order`, then reshaped."""

    shape: tuple[int, ...]
    order: tuple[int, ...]


def emit_for_model(
    dispatch: Dispatch,
    target: Target,
    symbol: str,
    epilogue: Epilogue,
    views: Sequence[View],
    result_shape: tuple[int, ...],
) -> Program:
    """A function on a model's own values, with its own epilogue. IREE hoists work on constants."""
    check_config(dispatch, target)
    function, arguments, operands = Function(symbol, is_labelled=True), [], []
    declared = [*dispatch.operation.inputs, *dispatch.operation.fused_inputs(epilogue)]
    for view, wanted in zip(views, _arguments(function, declared), strict=True):
        arguments.append(replace(wanted, shape=view.shape))
        moved = linalg.transpose(function, arguments[-1], view.order)
        operands.append(linalg.reshape(function, moved, wanted.shape))
    (result,) = _apply(function, dispatch, target, epilogue, operands)
    result = linalg.reshape(function, result, result_shape)
    parts = [function.definition(symbol, arguments, [result]), *function.executables]
    return Program("\n".join(parts) + "\n", symbol, (), tuple(function.evidence))


def _arguments(function: Function, operands: Sequence[Operand]) -> list[Tensor]:
    return [Tensor(function.fresh(each.name), each.shape, each.element) for each in operands]


def _apply(
    function: Function,
    dispatch: Dispatch,
    target: Target,
    epilogue: Epilogue,
    tensors: Sequence[Tensor],
) -> list[Tensor]:
    count = len(dispatch.operation.inputs)
    given = Operands(tuple(tensors[:count]), epilogue, tuple(tensors[count:]))
    return recipe_of(dispatch.config).emit(function, dispatch, target, given)
