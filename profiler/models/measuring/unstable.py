"""Building an unstable model again, with the witness that its check needs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ...core.errors import ProfilerError
from ...core.program import Status
from ...measure.runner import KernelError
from ..checking.cuts import continued
from ..checking.references import WrongModelError
from ..model import MAIN
from ..rewriting.builds import ModelBuilds, Rewritten
from ..rewriting.witness import WITNESS
from ..sources import Source
from .contest import TUNED, Contest

Rewrite = Callable[[ModelBuilds], Rewritten]


def rebuilt_with_witness(contest: Contest, rewrite: Rewrite) -> Rewritten | None:
    """Give our build a second check, if it failed where the reference's own outputs jump. Return
    the program that passes it, which is then the contest's tuned build."""
    job, checker, ours = contest.job, contest.checker, contest.trials.get(TUNED)
    if not ours or ours.status != Status.WRONG or not job.source or not checker.unstable:
        return None
    job.listener.step("Checking the model on both sides of its jumps")
    try:
        with job.source as source:
            return _checked_at_cuts(contest, source, rewrite)
    except (ProfilerError, KernelError) as error:
        if not checker.is_mostly_unstable:
            return None
        raise WrongModelError(
            f"it cannot be shown to be right. {checker.reference}'s own outputs jump when its "
            f"weights move by a few of their last places, and a check on both sides of the jumps "
            f"fails: {str(error).rstrip('.')}. Give it real inputs with --inputs, or build it "
            "unchecked with --budget=0."
        ) from None


def _checked_at_cuts(contest: Contest, source: Source, rewrite: Rewrite) -> Rewritten:
    job, checker, session = contest.job, contest.checker, contest.session
    if len(job.model.entries) > 1:
        raise ProfilerError("it cannot follow a cache that is kept in place")
    # The search holds all of a call's values at once.
    smallest = min(checker.unstable, key=lambda c: sum(a.size for a in (*c.inputs, *c.expected)))
    if not (cuts := source.cuts_for(smallest.inputs)):
        raise ProfilerError("no float in front of them was found")
    folder = job.folder / WITNESS
    packaging = replace(job.packaging, can_read_files=session.runner.is_local)
    ours = rewrite(ModelBuilds(source.with_cuts(cuts, folder), folder, session.compiler, packaging))
    if not (trial := contest.built(ours.program)).is_running:
        raise ProfilerError(f"the build that shows the values there fails: {trial.reason}")
    witness = partial(session.runner.call, replace(trial.kernel, function=WITNESS))
    checker.expect_at_cuts(continued(checker.workloads[MAIN].checks, source, cuts, witness), cuts)
    if not checker.is_right(trial):
        raise WrongModelError(trial.reason)
    contest.trials[TUNED] = trial
    return ours
