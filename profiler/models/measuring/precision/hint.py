"""Telling the user of an exact build when a narrower one would be faster."""

from ....core.target import Target
from ....recipes.cpu.microkernels import micro_kernel
from ....recipes.cpu.microkernels.base import QUANTIZED
from ...narrowing.groups import has_bf16
from ...planning.plan import Part, Plan
from ...result import ModelProfile
from ..profiling import times_of_parts

_LEAST_SHARE = 0.4


def hint_for(plan: Plan, profile: ModelProfile, target: Target) -> str:
    share = sum(own for part, own in times_of_parts(plan, profile, 1) if _has_f32_weights(part))
    if share < _LEAST_SHARE:
        return ""
    if has_bf16(target):
        return "--precision=bf16 or auto: this CPU multiplies bf16 faster than f32"
    if micro_kernel(QUANTIZED, target).features:
        return "--precision=auto --inputs=DIR: this CPU multiplies int8 faster"
    return ""


def _has_f32_weights(part: Part) -> bool:
    """The scales of quantised weights are floats too, so the largest constant counts."""
    inputs = part.operation.inputs if part.operation else ()
    weights = max((e for e in inputs if e.is_constant), key=lambda e: e.bytes, default=None)
    return part.precision == "f32" and weights is not None and "f" in weights.element
