"""The plans that need no search: every part in one precision, or as an earlier plan had it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...core.errors import ProfilerError
from ...core.target import Target
from ...operations.conv import Conv
from ..planning.precision import Calibration, Form, NarrowedPart, PrecisionPlan
from .groups import Group, Products, channels_of, digest_of_weights, has_bf16, is_faster_in_f32


def plan_of(
    mode: str,
    groups: Sequence[Group],
    forms: Mapping[int, Form],
    calibrations: Mapping[int, Calibration | None],
) -> PrecisionPlan:
    parts = (NarrowedPart(each.name, forms.get(p, Form.F32)) for p, each in enumerate(groups))
    fitted = (
        replace(part, calibration=calibrations.get(place)) if part.form == Form.INT8 else part
        for place, part in enumerate(parts)
    )
    return PrecisionPlan(mode, tuple(fitted), weights_digest=digest_of_weights(groups))


def uniform_plan(
    mode: str, groups: Sequence[Group], target: Target, allows_winograd: bool
) -> PrecisionPlan:
    forms = {}
    for place, group in enumerate(groups):
        for form in group.forms_for(mode, target):
            if not (form == Form.BF16 and allows_winograd and is_faster_in_f32(group, target)):
                forms[place] = form
    return plan_of(mode, groups, forms, {})


def reused_plan(given: PrecisionPlan, groups: Sequence[Group], target: Target) -> PrecisionPlan:
    """Keep the forms that this target has kernels for."""
    if [part.name for part in given.parts] != [group.name for group in groups]:
        raise ProfilerError(
            "the precisions in --tuned are for a model with other products. Give --precision to "
            "choose them anew."
        )
    parts = []
    for part, group in zip(given.parts, groups, strict=True):
        channels = channels_of(group.first) if isinstance(group, Products) else 0
        if part.calibration and part.calibration.factors.size != channels:
            raise ProfilerError(f"the calibration of {part.name} in --tuned has another length.")
        is_fixed = isinstance(group, Products) and isinstance(group.first, Conv)
        if part.calibration and is_fixed != (part.calibration.zero is not None):
            raise ProfilerError(f"the calibration of {part.name} in --tuned is damaged.")
        parts.append(part if group.has_kernels(part.form, target) else NarrowedPart(part.name))
    return replace(given, parts=tuple(parts))


def is_stale(plan: PrecisionPlan, groups: Sequence[Group]) -> bool:
    is_fitted = plan.max_error is not None or any(part.calibration for part in plan.parts)
    return is_fitted and plan.weights_digest != digest_of_weights(groups)


def stale_plan_error() -> ProfilerError:
    return ProfilerError(
        "the plan in --tuned was calibrated for other weights. Give --inputs a folder of samples, "
        "and no --budget=0, to calibrate it again."
    )


def remarks_on(plan: PrecisionPlan, target: Target) -> list[str]:
    forms = set(plan.forms.values())
    if not plan.parts:
        return [f"nothing runs in {plan.mode}: the model has no product of f32 with fixed weights"]
    if not has_bf16(target) and Form.BF16 in forms:
        return ["this CPU has no bf16 instructions, so the plan's bf16 parts gain nothing"]
    if not has_bf16(target) and plan.mode == "bf16":
        narrowed = "only weights that are bound by memory are" if forms else "nothing is"
        return [
            f"bf16 would be slower than f32 on this CPU, which lacks it, so {narrowed} narrowed"
        ]
    return []
