"""Tuning specs: transform-dialect modules that put a config on each op they match."""

from collections.abc import Sequence
from dataclasses import replace

from ..core.config import Dispatch
from . import cpu_linalg, gpu, linalg
from .builder import Function

_ANY_OP, _ANY_PARAM, _SIZES = "!transform.any_op", "!transform.any_param", "!transform.param<i64>"
_SEQUENCE = "transform.named_sequence"


def _loops(dispatch: Dispatch) -> str:
    """IREE removes the loops of one step before it matches."""
    operation = dispatch.operation
    sizes = (operation.batch, operation.m, operation.n, operation.k)
    return "".join(loop for loop, size in zip("bmnk", sizes, strict=True) if size > 1)


def attribute_of(dispatch: Dispatch) -> str | None:
    """The `compilation_info` that says all of a config; None if it needs other IR too."""
    operation, config, loops = dispatch.operation, dispatch.config, _loops(dispatch)
    if operation.window or config.slices > 1 or "k" not in loops or not {"m", "n"} & set(loops):
        return None
    function = Function("")
    if config.recipe == "tiled":
        info = cpu_linalg.tiles_of(function, config, loops)
    elif config.recipe in ("simt", "mma") and loops.endswith("mnk"):
        is_ragged = (
            operation.m % config["wm"] or operation.n % config["wn"] or operation.k % config["kr"]
        )
        if is_ragged and config.word("pipeline") == "vector_distribute":
            return None
        matched = operation if "b" in loops else replace(operation, kind="matmul")
        info = gpu.cuda_info(function, matched, config)
    else:
        return None
    return info.removeprefix("compilation_info = ")


def tuning_spec(dispatches: Sequence[Dispatch], comments: Sequence[str]) -> str:
    cases = ",\n".join(f"        @match_{each.operation.name} -> @attach" for each in dispatches)
    return f"""\
{"".join(f"// {comment}{chr(10)}" for comment in comments)}\
module @dispatch_profiler attributes {{
    transform.with_named_sequence, iree_codegen.tuning_spec_with_default_entrypoint}} {{
  {_SEQUENCE} @attach(
      %op: {_ANY_OP} {{transform.readonly}}, %info: {_ANY_PARAM} {{transform.readonly}}) {{
    transform.annotate %op "compilation_info" = %info : {_ANY_OP}, {_ANY_PARAM}
    transform.yield
  }}
{"".join(map(_matcher, dispatches))}\
  {_SEQUENCE} @__kernel_config(%root: {_ANY_OP} {{transform.consumed}}) -> {_ANY_OP}
      attributes {{iree_codegen.tuning_spec_entrypoint}} {{
    %done = transform.foreach_match in %root
{cases}
        : ({_ANY_OP}) -> {_ANY_OP}
    transform.yield %done : {_ANY_OP}
  }}
}}
"""


def _matcher(dispatch: Dispatch) -> str:
    operation, loops = dispatch.operation, _loops(dispatch)
    dims = ["".join(d for d in each if d in loops) for each in linalg.operand_dims(operation)]
    sizes = zip("bmnk", (operation.batch, operation.m, operation.n, operation.k), strict=True)
    checks = "\n".join(
        f"    transform.iree.match.dims_equal %{loop}, {[size] * (size > 1)} : {_SIZES}"
        for loop, size in sizes
    )
    return f"""\
  {_SEQUENCE} @match_{operation.name}(%op: {_ANY_OP} {{transform.readonly}})
      -> ({_ANY_OP}, {_ANY_PARAM}) {{
    transform.iree.match.has_no_lowering_config %op : {_ANY_OP}
    %b, %m, %n, %k = transform.iree.match.contraction %op, lhs_type = {operation.input_type},
        rhs_type = {operation.input_type}, output_type = {operation.result_type},
        {linalg.indexing_maps(loops, dims)}
        : {_ANY_OP} -> {_SIZES}
{checks}
    %info = transform.param.constant {attribute_of(dispatch)} -> {_ANY_PARAM}
    transform.yield %op, %info : {_ANY_OP}, {_ANY_PARAM}
  }}
"""
