"""Opening a contest: the expected outputs, IREE's stock builds, and a profile of the draft."""

from concurrent.futures import ThreadPoolExecutor

from ...core.errors import ProfilerError
from ...core.program import Status
from ...measure.trial import Trial
from ..checking.references import WrongModelError, check_informative, expecting, first_difference
from ..model import MAIN, refusal
from ..result import ModelProfile
from ..rewriting.builds import DEFAULT, Rewritten
from .contest import Contest
from .profiling import profile_in

_DRAFT = "draft"
# IREE's other modes are left out if each would take longer to build than this, and than this
# share of the budget, while the draft is already so many times faster than the default.
_LONG_BUILD_SECONDS, _LONG_BUILD_SHARE, _FAR_AHEAD = 8, 0.05, 1.5


def enter_baselines(contest: Contest, draft: Rewritten) -> ModelProfile | None:
    """Check the stock builds against the source, and return the draft's profile."""
    job, stock = contest.job, contest.builds.stock()
    programs = {DEFAULT: stock.pop(DEFAULT)}
    if draft.program.evidence:
        programs[_DRAFT] = draft.program
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_source, contest)
        contest.enter(programs)
        running.result()
    drafted, default = contest.trials.pop(_DRAFT, None), contest.trials[DEFAULT]
    contest.take_reference()
    contest.check()
    profile = profile_in(contest, drafted, draft, 0.5) if drafted and drafted.is_running else None
    if stock and drafted and _can_skip_other_modes(contest, drafted, default):
        contest.notes.append(f"IREE's modes {' and '.join(stock)} were not built, to save time")
    elif stock:
        job.listener.step("Compiling IREE's other modes")
        contest.enter(stock)
        contest.take_reference()
        contest.check()
    # What IREE cannot build, or gets wrong, may lie in the ops that we replace.
    if not contest.running() and not (contest.reference and drafted and contest.is_right(drafted)):
        raise failure_of(contest)
    check_informative(contest.workloads[MAIN])
    return profile


def _can_skip_other_modes(contest: Contest, draft: Trial[str], default: Trial[str]) -> bool:
    long_build = max(_LONG_BUILD_SECONDS, _LONG_BUILD_SHARE * contest.job.options.budget)
    if not default.is_running or default.build.seconds <= long_build:
        return False
    contest.session.calibrate(draft)
    return draft.is_running and _FAR_AHEAD * draft.timing.call_seconds < default.timing.call_seconds


def run_source(contest: Contest) -> None:
    """Make the source's outputs those that `main` is expected to give."""
    source, workload = contest.job.source, contest.workloads[MAIN]
    if not source:
        return
    try:
        with source:
            reference = source.reference([case.inputs for case in workload.checks])
    except ProfilerError as error:
        contest.notes.append(
            f"it is not checked against its source, since {str(error).rstrip('.')}"
        )
        return
    if reference:
        contest.workloads[MAIN] = expecting(workload, reference)
        contest.reference = reference.runtime


def failure_of(contest: Contest) -> ProfilerError:
    """Explain why no build works."""
    job, trials = contest.job, list(contest.trials.values())
    wrong = next((trial for trial in trials if trial.status == Status.WRONG), None)
    if wrong and job.source and contest.reference:
        job.listener.step("Looking for the first node that differs")
        case = contest.failing_case(wrong)
        node = first_difference(job.source, job.model, case, contest.session, job.folder / "nodes")
        return WrongModelError(
            f"IREE does not give {contest.reference}'s values, so no model was written: "
            f"{wrong.reason}.{node}"
        )
    if trials[0].build.failure:
        return ProfilerError(refusal(job.model, trials[0].reason))
    return ProfilerError(
        f"it fails on the sample inputs: {trials[0].reason}. Give it valid ones with --inputs."
    )
