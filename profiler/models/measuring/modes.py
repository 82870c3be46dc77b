"""Trying IREE's other modes for what no recipe takes, beside our kernels."""

from collections.abc import Callable

from ...backends.registry import backend_of
from ..result import ModelProfile
from ..rewriting.builds import DEFAULT, Rewritten
from .contest import TUNED, Contest
from .profiling import REST, profile_in

# Each mode costs a build, which is not worth it where IREE's dispatches take less than this.
_LEAST_SHARE, _LEAST_MS = 0.25, 0.2
_DATA_TILING = "data_tiling"


def with_best_mode(
    contest: Contest, draft: Rewritten, rebuild: Callable[[str], Rewritten]
) -> Rewritten:
    """Keep the mode whose build wins a race. `rebuild` names a build in `contest.stock_mode`."""
    job, trial = contest.job, contest.trials[TUNED]
    has_own_mode = any(flag.startswith("--iree-opt-") for flag in job.packaging.flags)
    if has_own_mode or job.earlier or contest.stock_mode != DEFAULT:
        return draft
    if not (profile := profile_in(contest, trial, draft)):
        return draft
    contest.profiles[trial.kernel] = profile
    for mode in _worth_trying(contest, draft, profile):
        if job.search and job.seconds_left < 2 * contest.seconds_to_finish:
            break
        job.listener.step(f"Trying IREE's mode {mode} for the rest")
        earlier, contest.stock_mode = contest.stock_mode, mode
        other = rebuild(mode)
        if contest.challenge(other.program, must_win=True, what=f"the build in the mode {mode}"):
            draft = other
        else:
            contest.stock_mode = earlier
    if contest.stock_mode != DEFAULT:
        contest.notes.append(f"what is left to IREE was faster in its mode {contest.stock_mode}")
    return draft


def _worth_trying(contest: Contest, draft: Rewritten, profile: ModelProfile) -> list[str]:
    left_ms = sum(row.total_ms for row in profile.dispatches if not row.config and row.name != REST)
    if left_ms < max(_LEAST_SHARE * profile.runtime_ms, _LEAST_MS):
        return []
    # Data tiling changes only products.
    leaves_products = any(not part.is_replaced for part in draft.plan.parts)
    target = contest.session.target
    others = [mode for mode in backend_of(target).stock_flags(target) if mode != DEFAULT]
    return [mode for mode in others if mode != _DATA_TILING or leaves_products]
