"""Every recipe, and the functions around one."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..core.config import Dispatch
from ..core.program import PREPARE, PREPARED, Program
from ..core.target import Target
from . import conv, cpu_linalg, gpu, linalg
from .builder import Function, Tensor
from .knobs import check_knobs
from .loops.blocked import blocked
from .loops.direct import direct
from .loops.dot import dot
from .operands import Operands, Recipe, then_tail
from .tail import Tail, tail_of


def _stock(function: Function, dispatch: Dispatch, _: Target, lhs: Tensor, rhs: Tensor) -> Tensor:
    form = conv.named if dispatch.operation.window else linalg.matmul
    return form(function, dispatch.operation, lhs, rhs)


RECIPES: dict[str, Recipe] = {
    "stock": then_tail(_stock),
    "tiled": then_tail(cpu_linalg.tiled),
    "packed": then_tail(cpu_linalg.packed),
    "blocked": blocked,
    "direct": direct,
    "dot": then_tail(dot),
    "simt": then_tail(gpu.cuda),
    "mma": then_tail(gpu.cuda),
    "spirv": then_tail(gpu.spirv),
}


def emit(dispatch: Dispatch, target: Target, symbol: str, flags: Sequence[str]) -> Program:
    """A function that takes the operands in their ordinary layout and returns the result.

    Where constant weights are packed, it calls one function that packs them and one that is timed.
    """
    function = Function(symbol, sets_weights_apart=dispatch.operation.constant_weights)
    tail = tail_of(dispatch.operation)
    arguments = _operands(function, dispatch, tail)
    result = _apply(function, dispatch, target, tail, arguments)
    packed = function.weights.latest if function.weights is not function else None
    if packed is None:
        parts, preparation = [function.definition(symbol, arguments, result)], ""
    else:
        lhs, rhs, *fused = arguments
        whole = Function(symbol)
        ready = whole.call(symbol + PREPARE, [rhs], packed)
        total = whole.call(symbol + PREPARED, [lhs, ready, *fused], result)
        parts = [
            whole.definition(symbol, arguments, total),
            function.weights.definition(symbol + PREPARE, [rhs], packed),
            function.definition(symbol + PREPARED, [lhs, packed, *fused], result),
        ]
        preparation = hashlib.sha256(function.weights.text(0).encode()).hexdigest()[:16]
    mlir = "\n".join([*parts, *function.executables]) + "\n"
    return Program(mlir, symbol, tuple(flags), tuple(function.evidence), preparation=preparation)


@dataclass(frozen=True)
class View:
    """How a model holds an operand: it is to be transposed by `order`, then reshaped."""

    shape: tuple[int, ...]
    order: tuple[int, ...]


def emit_for_model(
    dispatch: Dispatch,
    target: Target,
    symbol: str,
    tail: Tail,
    views: Sequence[View],
    result_shape: tuple[int, ...],
) -> Program:
    """A function on a model's own values, with its own tail. IREE hoists the work on constants."""
    function, arguments, operands = Function(symbol, is_labelled=True), [], []
    for view, wanted in zip(views, _operands(function, dispatch, tail), strict=True):
        arguments.append(replace(wanted, shape=view.shape))
        moved = linalg.transpose(function, arguments[-1], view.order)
        operands.append(linalg.reshape(function, moved, wanted.shape))
    result = _apply(function, dispatch, target, tail, operands)
    return _piece(function, arguments, linalg.reshape(function, result, result_shape))


def emit_on_one_value(
    symbol: str,
    target: Target,
    kernel: Callable[[Function, Target, Tensor], Tensor],
    source: Tensor,
    result_shape: tuple[int, ...],
) -> Program:
    function = Function(symbol, is_labelled=True)
    result = linalg.reshape(function, kernel(function, target, source), result_shape)
    return _piece(function, [source], result)


def _piece(function: Function, arguments: Sequence[Tensor], result: Tensor) -> Program:
    parts = [function.definition(function.symbol, arguments, result), *function.executables]
    return Program("\n".join(parts) + "\n", function.symbol, (), tuple(function.evidence))


def _operands(function: Function, dispatch: Dispatch, tail: Tail) -> list[Tensor]:
    operation = dispatch.operation
    return [
        Tensor(function.fresh("lhs"), operation.lhs_shape, operation.input_type),
        Tensor(function.fresh("rhs"), operation.rhs_shape, operation.input_type),
        *(
            Tensor(function.fresh("fused"), operation.shape_along(dims), operation.result_type)
            for dims in tail.operands
        ),
    ]


def _apply(
    function: Function, dispatch: Dispatch, target: Target, tail: Tail, operands: Sequence[Tensor]
) -> Tensor:
    check_knobs(dispatch, target)
    recipe = RECIPES[dispatch.config.recipe]
    given = Operands(operands[0], operands[1], tail, tuple(operands[2:]))
    if dispatch.operation.window and not dispatch.config.is_stock:
        return conv.by_product(recipe, function, dispatch, target, given)
    return recipe(function, dispatch, target, given)
