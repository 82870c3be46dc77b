"""Every recipe, and the stand-alone function around one."""

from collections.abc import Callable, Sequence

from ..core.config import Dispatch
from ..core.errors import unknown
from ..core.program import Program
from ..core.target import Target
from . import cpu_linalg, gpu, linalg
from .builder import Function, Tensor
from .loops.blocked import blocked
from .loops.dot import dot

Recipe = Callable[[Function, Dispatch, Target, Tensor, Tensor], Tensor]
"""From the values of the operands to the value of the result."""


def _stock(function: Function, dispatch: Dispatch, _: Target, lhs: Tensor, rhs: Tensor) -> Tensor:
    return linalg.matmul(function, dispatch.operation, lhs, rhs)


RECIPES: dict[str, Recipe] = {
    "stock": _stock,
    "tiled": cpu_linalg.tiled,
    "packed": cpu_linalg.packed,
    "blocked": blocked,
    "dot": dot,
    "simt": gpu.cuda,
    "mma": gpu.cuda,
    "spirv": gpu.spirv,
}


def emit(dispatch: Dispatch, target: Target, symbol: str, flags: Sequence[str]) -> Program:
    """A function that takes the operands in their ordinary layout and returns the result."""
    operation, recipe = dispatch.operation, dispatch.config.recipe
    if recipe not in RECIPES:
        raise unknown("recipe", recipe, RECIPES)
    function = Function(symbol)
    lhs = Tensor(function.fresh("lhs"), operation.lhs_shape, operation.input_type)
    rhs = Tensor(function.fresh("rhs"), operation.rhs_shape, operation.input_type)
    result = RECIPES[recipe](function, dispatch, target, lhs, rhs)
    function.line(f"return {result.name} : {result.type}")
    signature = f"({lhs.name}: {lhs.type}, {rhs.name}: {rhs.type}) -> {result.type}"
    parts = [f"func.func @{symbol}{signature} {{\n{function.text(2)}\n}}", *function.executables]
    return Program("\n".join(parts) + "\n", symbol, tuple(flags), tuple(function.evidence))
