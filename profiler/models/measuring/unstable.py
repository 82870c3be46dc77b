"""Building the witness that an unstable model's check needs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ...core.errors import ProfilerError
from ...core.program import Status
from ...measure.kernel import Kernel
from ...measure.runner import KernelError
from ...measure.verify import mismatch
from ..checking.cuts import DisagreementError, continued
from ..checking.references import WrongModelError
from ..model import MAIN
from ..rewriting.builds import ModelBuilds, Rewritten
from ..sources import Source
from .contest import TUNED, Contest

Rewrite = Callable[[ModelBuilds], Rewritten]


def check_at_cuts(contest: Contest, rewrite: Rewrite) -> None:
    """Give our build a second check, if it failed where the reference's own outputs jump."""
    job, checker, ours = contest.job, contest.checker, contest.trials.get(TUNED)
    if not ours or ours.status != Status.WRONG or not job.source:
        return
    job.listener.step("Checking the model on both sides of its jumps")
    try:
        with job.source as source:
            problem = _problem_at_cuts(contest, source, rewrite)
    except (ProfilerError, KernelError, DisagreementError) as error:
        problem = str(error).rstrip(".")
    if problem and checker.is_mostly_unstable:
        raise WrongModelError(
            f"it cannot be shown to be right. {checker.reference}'s own outputs jump when its "
            f"weights move by a few of their last places, and a check on both sides of the jumps "
            f"fails: {problem}. Give it real inputs with --inputs, or build it unchecked with "
            "--budget=0."
        )


def _problem_at_cuts(contest: Contest, source: Source, rewrite: Rewrite) -> str:
    checker, ours, runner = contest.checker, contest.trials[TUNED], contest.session.runner
    # The search holds all of a call's values at once.
    smallest = min(checker.unstable, key=lambda c: sum(a.size for a in (*c.inputs, *c.expected)))
    if not (cuts := source.cuts_for(smallest.inputs)):
        return "no float in front of them was found"
    build, problem = partial(runner.call, ours.kernel), ""
    # A witness that ends at the cuts is quick to build, but its kernels may be fused otherwise.
    for kept in ((), source.dataflow().outputs):
        witness = partial(runner.call, _witness(contest, source, [*kept, *cuts], rewrite))
        cases = continued(checker.workloads[MAIN].checks, source, cuts, witness, build)
        problems = (mismatch(case, build(list(case.inputs))) for case in cases)
        if not (problem := next(filter(None, problems), "")):
            checker.check_again(ours, cases, cuts)
            return "" if ours.is_running else ours.reason
    return problem


def _witness(contest: Contest, source: Source, shown: Sequence[str], rewrite: Rewrite) -> Kernel:
    folder = contest.job.folder / f"witness{len(shown)}"
    packaging = replace(contest.job.packaging, can_read_files=contest.session.runner.is_local)
    builds = ModelBuilds(source.showing(shown, folder), folder, contest.session.compiler, packaging)
    if not (trial := contest.built(rewrite(builds).program)).is_running:
        raise ProfilerError(f"the build that shows the values there fails: {trial.reason}")
    return trial.kernel
