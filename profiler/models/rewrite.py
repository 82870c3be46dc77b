"""Putting recipes in the place of a model's ops."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir

from ..core.program import Program
from ..core.target import Target
from ..recipes.config import Config, Dispatch
from ..recipes.programs import View, emit_for_model
from .bindings import producer, static_shape
from .matching.sites import Match

_REMOVABLE_DIALECTS = ("arith", "linalg", "tensor")


@dataclass(frozen=True)
class Replacement:
    program: Program
    operands: Sequence[Any]
    op: Any
    """The one whose result it computes."""


def replacement_of(match: Match, config: Config, target: Target) -> Replacement:
    dispatch, epilogue = Dispatch(match.operation, config), match.fusion.epilogue
    views = [View(static_shape(source.value) or (), source.order) for source in match.sources]
    shape = static_shape(match.fusion.result) or ()
    # Ops that are alike get one name, and so share their executables.
    digest = hashlib.sha256(repr((dispatch, epilogue, views, shape)).encode()).hexdigest()[:6]
    program = emit_for_model(
        dispatch, target, f"{dispatch.operation.name}_{digest}", epilogue, views, shape
    )
    return Replacement(program, [source.value for source in match.sources], match.fusion.ops[-1])


def rewrite(module: Any, replacements: Sequence[Replacement]) -> None:
    results = [_insert(module, replacement) for replacement in replacements]
    # One op's result may be another's operand, so uses move only when all are in place.
    for replacement, result in zip(replacements, results, strict=True):
        replacement.op.result.replace_all_uses_with(result)
    _remove_dead([replacement.op for replacement in replacements])


def _insert(module: Any, replacement: Replacement) -> Any:
    piece = ir.Module.parse(replacement.program.mlir, module.context)
    function, *executables = piece.body.operations
    for executable in executables:
        if executable.attributes["sym_name"].value not in ir.SymbolTable(module.operation):
            module.body.append(executable)
    block = function.regions[0].blocks[0]
    for argument, value in zip(block.arguments, replacement.operands, strict=True):
        argument.replace_all_uses_with(value)
    *body, end = block.operations
    result = end.operands[0]
    end.erase()
    for op in body:
        op.move_before(replacement.op)
    return result


def _remove_dead(ops: list[Any]) -> None:
    waiting = dict.fromkeys(ops)
    while waiting:
        op = waiting.popitem()[0]
        is_used = any(True for result in op.results for _ in result.uses)
        if not is_used and op.name.partition(".")[0] in _REMOVABLE_DIALECTS:
            waiting |= dict.fromkeys(filter(None, map(producer, op.operands)))
            op.erase()
