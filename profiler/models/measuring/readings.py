"""Trying other readings of parts in the model: direct for Winograd's, and apart for fused.

Such a choice moves work into memory or out of it, which an operation that runs alone, with its
weights in a cache, does not feel.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from ..matching.sites import FUSED_KINDS
from ..planning.plan import Part, is_exact
from ..rewriting.builds import Rewritten
from .contest import TUNED, Contest
from .profiling import profile_in, times_of_parts

# It takes two builds, and should leave most of the budget to the search.
_BUILDS_TO_AFFORD = 5
_LEAST_GAIN = 1.05
Timed = Sequence[tuple[Part, float]]


def has_other_reading(part: Part) -> bool:
    if not (part.is_replaced and part.operation and part.config):
        return False
    return part.operation.kind in FUSED_KINDS or not is_exact(part.operation, part.config)


def with_best_readings(
    contest: Contest, draft: Rewritten, rebuild: Callable[[frozenset[str]], Rewritten]
) -> Rewritten:
    """Build the model with every such part read the other way, and keep that for the parts where
    it is faster. `rebuild` takes the names of the operations to read otherwise."""
    job, holder = contest.job, contest.trials[TUNED]
    doubtful = frozenset(part.name for part in draft.plan.parts if has_other_reading(part))
    if not doubtful or job.seconds_left < _BUILDS_TO_AFFORD * contest.seconds_to_finish:
        return draft
    job.listener.step("Trying other readings")
    other = rebuild(doubtful)
    trial = contest.built(other.program)
    gain = contest.speedup_of(trial, holder) if trial.is_running else None
    before = profile_in(contest, holder, draft)
    if not gain or not before or not (after := profile_in(contest, trial, other)):
        return draft
    better = faster_otherwise(
        times_of_parts(draft.plan, before, gain.ratio), times_of_parts(other.plan, after, 1)
    )
    if not better:
        return draft
    ours = other if better == doubtful else rebuild(better)
    return ours if contest.challenge(ours.program, must_win=True) else draft


def faster_otherwise(draft: Timed, other: Timed) -> frozenset[str]:
    """A part of the other plan stands for the draft's that starts at the same op, or else for the
    last one before it that has another reading."""
    names = {part.start: part.name for part, _ in draft}
    doubtful = {part.start: part.name for part, _ in draft if has_other_reading(part)}
    before, after = defaultdict[str, float](float), defaultdict[str, float](float)
    for part, time in draft:
        before[part.name] += time
    for part, time in other:
        earlier = [name for start, name in doubtful.items() if start < part.start]
        after[names.get(part.start) or (earlier[-1] if earlier else "")] += time
    return frozenset(
        name for name in doubtful.values() if 0 < _LEAST_GAIN * after[name] < before[name]
    )
