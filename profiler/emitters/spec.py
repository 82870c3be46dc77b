"""Tuning specs: transform-dialect modules that put a config on each op they match."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from . import linalg

_ANY_OP, _ANY_PARAM, _SIZES = "!transform.any_op", "!transform.any_param", "!transform.param<i64>"
_SEQUENCE = "transform.named_sequence"


@dataclass(frozen=True)
class SpecRule:
    """A rule pairs a contraction to match with the `compilation_info` that it gets."""

    name: str
    sizes: Mapping[str, int]
    """The keys are the loops b, m, n and k."""
    operand_dims: Sequence[str]
    input_type: str
    result_type: str
    info: str


def matched_loops(sizes: Mapping[str, int]) -> str:
    """IREE removes the loops of one step before it matches."""
    return "".join(loop for loop, size in sizes.items() if size > 1)


def tuning_spec(rules: Sequence[SpecRule], comments: Sequence[str]) -> str:
    cases = ",\n".join(f"        @match_{rule.name} -> @attach" for rule in rules)
    return f"""\
{"".join(f"// {comment}{chr(10)}" for comment in comments)}\
module @dispatch_profiler attributes {{
    transform.with_named_sequence, iree_codegen.tuning_spec_with_default_entrypoint}} {{
  {_SEQUENCE} @attach(
      %op: {_ANY_OP} {{transform.readonly}}, %info: {_ANY_PARAM} {{transform.readonly}}) {{
    transform.annotate %op "compilation_info" = %info : {_ANY_OP}, {_ANY_PARAM}
    transform.yield
  }}
{"".join(map(_matcher, rules))}\
  {_SEQUENCE} @__kernel_config(%root: {_ANY_OP} {{transform.consumed}}) -> {_ANY_OP}
      attributes {{iree_codegen.tuning_spec_entrypoint}} {{
    %done = transform.foreach_match in %root
{cases}
        : ({_ANY_OP}) -> {_ANY_OP}
    transform.yield %done : {_ANY_OP}
  }}
}}
"""


def _matcher(rule: SpecRule) -> str:
    loops, info = matched_loops(rule.sizes), rule.info.removeprefix("compilation_info = ")
    dims = ["".join(dim for dim in each if dim in loops) for each in rule.operand_dims]
    checks = "\n".join(
        f"    transform.iree.match.dims_equal %{loop}, {[size] if size > 1 else []} : {_SIZES}"
        for loop, size in rule.sizes.items()
    )
    return f"""\
  {_SEQUENCE} @match_{rule.name}(%op: {_ANY_OP} {{transform.readonly}})
      -> ({_ANY_OP}, {_ANY_PARAM}) {{
    transform.iree.match.has_no_lowering_config %op : {_ANY_OP}
    %b, %m, %n, %k = transform.iree.match.contraction %op, lhs_type = {rule.input_type},
        rhs_type = {rule.input_type}, output_type = {rule.result_type},
        {linalg.indexing_maps(loops, dims)}
        : {_ANY_OP} -> {_SIZES}
{checks}
    %info = transform.param.constant {info} -> {_ANY_PARAM}
    transform.yield %op, %info : {_ANY_OP}, {_ANY_PARAM}
  }}
"""
