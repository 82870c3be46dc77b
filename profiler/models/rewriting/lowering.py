"""Lowering an imported model to linalg, and finding the types that it computes in."""

from pathlib import Path
from typing import Any

from ...core.errors import ProfilerError, error_context
from ...recipes.programs import KEEP_F64
from ...toolchain.compiler import Compiler
from ..graph.files import parse_file
from ..graph.ir import Module, Op, body_of, element_of, functions_of, ops_of_functions, run_passes
from ..model import Model, refusal
from .cached_attention import with_attention_calls

TO_LINALG = ("--compile-to=input", "--iree-torch-emit-async-entry-points=false", KEEP_F64)
# A dynamic shape becomes static once the ops that compute it are folded, in several rounds.
_SIMPLIFY = "inline,canonicalize,cse," + "resolve-shaped-type-result-dims,canonicalize,cse," * 3
_INPUT_DIALECTS = ("torch", "torch_c", "tm_tensor", "stablehlo", "chlo", "vhlo", "tosa")
_EXACT = ("arith.constant", "arith.select", "arith.extf", "arith.bitcast")


def in_linalg(model: Model, folder: Path, compiler: Compiler) -> Any:
    """Lower a model. A user's own MLIR is not touched if it is in linalg already."""
    if not model.keeps_user_mlir:
        return _simplified(_lowered(model, folder, compiler))
    with error_context(model.name):
        module = parse_file(model.path)
    is_linalg = not any(
        op.name.partition(".")[0] in _INPUT_DIALECTS for op in ops_of_functions(module)
    )
    return module if is_linalg else parse_file(_lowered(model, folder, compiler))


def _lowered(model: Model, folder: Path, compiler: Compiler) -> Path:
    """Lower the model to linalg, and return the path of its bytecode."""
    output = folder / "linalg.mlirbc"
    source = with_attention_calls(model, folder / "calls.mlirbc")
    if problem := compiler.convert(source, [*TO_LINALG, "--emit-mlir-bytecode"], output):
        raise ProfilerError(f"{model.name}: {refusal(model, problem)}")
    return output


def _simplified(source: Path) -> Any:
    module = parse_file(source)
    try:
        run_passes(module, _SIMPLIFY + "symbol-dce")
    except ProfilerError as error:
        raise ProfilerError(
            f"the model is not valid at these sizes: {error}. Check each --dim."
        ) from None
    return module


def computed_elements(module: Module) -> set[str]:
    """Return the types that arithmetic yields. One that is only stored or moved rounds nothing,
    and counts only where no float is computed."""
    kinds = [each.attributes["function_type"].value for each in functions_of(module).values()]
    crossing = (each for kind in kinds for each in (*kind.inputs, *kind.results))
    held = {str(each.element_type) for each in crossing if hasattr(each, "element_type")}
    computed: set[str] = set()
    for op in ops_of_functions(module):
        own = {element_of(value) for value in op.results if getattr(value.type, "rank", 0)}
        held |= own
        if _rounds(op):
            computed |= own
    return computed if any("f" in each for each in computed) else held


def _rounds(op: Op) -> bool:
    if op.name.startswith(("linalg.", "tensor.")) and len(op.regions):
        return any(map(_rounds, body_of(op)))
    is_moving = op.name.startswith(
        ("tensor.", "hal.", "util.", "flow.", "linalg.yield", "linalg.index")
    )
    return not is_moving and op.name not in _EXACT
