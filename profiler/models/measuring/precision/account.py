"""What each narrowed part bought, and what the mixtures that were tried would have."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import mean

from ....operations.base import Operation
from ...narrowing.edits import mark_of
from ...narrowing.groups import Group, without_extras
from ...planning.plan import Plan
from ...planning.precision import Form, PrecisionPlan
from ...result import ModelPrecision, ModelProfile, PrecisionPart, PrecisionTrial
from ..profiling import times_of_parts
from .bench import times_by_node
from .mixtures import in_effect
from .trying import Switchboard


def unmeasured_account(plan: PrecisionPlan) -> ModelPrecision:
    parts = tuple(PrecisionPart(part.name, part.form.value) for part in plan.parts)
    return ModelPrecision(plan.mode, parts, plan.max_error)


def exact_shares(groups: Sequence[Group], exact: Plan, profile: ModelProfile | None) -> list[float]:
    """Return each part's share of the exact build's time, by the operations of its sizes. One that
    is fused with others there has none."""
    alike: dict[Operation, list[float]] = defaultdict(list)
    for part, share in times_of_parts(exact, profile, 1) if profile else ():
        if part.operation:
            alike[without_extras(part.operation)].append(share)
    return [sum(mean(alike[each.operation] or [0]) for each in group.members) for group in groups]


def savings(
    plan: Plan, profile: ModelProfile, speedup: float, shares: Sequence[float]
) -> dict[int, float]:
    """A race gave the `speedup`, which puts the two builds' profiles on one clock."""
    after = times_by_node(plan, profile, profile.runtime_ms)
    return {
        place: shares[place] * speedup * profile.runtime_ms - after[mark_of(place, form)]
        for place, form in (plan.precision.forms.items() if plan.precision else ())
        if shares[place]
    }


def described_parts(
    groups: Sequence[Group],
    forms: Mapping[int, Form],
    saved_ms: Mapping[int, float],
    board: Switchboard | None,
) -> tuple[PrecisionPart, ...]:
    """A part that stayed in f32 has the error of its least harmful form, which says why."""
    steps, parts = board.steps if board else (), []
    for place, group in enumerate(groups):
        form = forms.get(place, Form.F32)
        harms = (s.harm for s in steps if s.place == place and form in (s.form, Form.F32))
        error = min(harms, default=None)
        parts.append(PrecisionPart(group.name, form.value, group.nodes, saved_ms.get(place), error))
    return tuple(parts)


def described_trials(board: Switchboard, shares: Sequence[float]) -> tuple[PrecisionTrial, ...]:
    places, trials = {step.place for step in board.steps}, []
    for mixture, error in board.tried:
        steps = in_effect(mixture)
        saved = sum(step.saved_ms for step in steps) / board.exact_ms(places)
        left = 1 - saved * sum(shares[place] for place in places)
        trials.append(PrecisionTrial(len(steps), error, 1 / left))
    return tuple(trials)
