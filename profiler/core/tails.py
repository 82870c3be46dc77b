"""The names of what may be fused after an operation."""

from collections.abc import Sequence

from .dtypes import is_float
from .errors import ProfilerError, unknown

OPERAND_DIMS = {"bias": "n", "scale": "n", "add": "bmn", "mul": "bmn"}
"""The steps that take an operand, and which of batch, rows and columns it varies along."""
CURVES = ("gelu", "silu", "sigmoid", "tanh")
STEPS = (*OPERAND_DIMS, "relu", *CURVES)


def check_tail(tail: Sequence[str], result_type: str) -> None:
    for step in tail:
        if step not in STEPS:
            raise unknown("fused step", step, STEPS)
        if step in CURVES and not is_float(result_type):
            raise ProfilerError(f"{step} needs a floating-point result, not {result_type}.")
    if len(set(tail)) < len(tail):
        raise ProfilerError("an operation can have each fused step once.")
