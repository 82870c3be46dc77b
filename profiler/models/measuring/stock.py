"""Checking a model's builds, with as many of IREE's stock modes as are needed or affordable."""

from ...core.errors import ProfilerError
from ...core.program import Status
from ..checking.references import WrongModelError, check_informative, source_of_error
from ..model import MAIN, refusal
from ..rewriting.builds import DEFAULT
from .contest import TUNED, Contest

# A search gives stock modes up to this share of its time. IREE's default may always take a few
# seconds, so that a small model's result has it.
_STOCK_SHARE, _FEW_SECONDS = 1 / 3, 15
# IREE's default takes about this many times as long to run as our build.
_DEFAULT_SLOWDOWN = 8
# The other modes will not catch up with a build that is this many times as fast as the default.
_FAR_AHEAD = 1.5


def check_builds(contest: Contest) -> None:
    """Leave at least one build that is right in the contest, or raise an error that says why."""
    if _wants_default(contest):
        stock, began = contest.builds.stock(), contest.job.stopwatch.seconds
        contest.job.listener.step("Compiling IREE's default")
        contest.enter_stock({DEFAULT: stock.pop(DEFAULT)})
        if stock and _wants_other_modes(contest, contest.job.stopwatch.seconds - began):
            contest.job.listener.step("Compiling IREE's other modes")
            contest.enter_stock(stock)
    if not contest.checker.has_expected_outputs or not contest.running():
        raise _failure_of(contest)
    check_informative(contest.checker.workloads[MAIN])


def _wants_default(contest: Contest) -> bool:
    job, tuned = contest.job, contest.tuned
    if contest.checker.cuts:  # The expected outputs follow from our own build's last bits.
        return False
    if not tuned or not contest.can_race_source or job.races_stock:
        return True
    running = contest.checker.seconds + contest.seconds_to_race
    seconds = tuned.build.seconds + _DEFAULT_SLOWDOWN * running
    share = 0 if job.narrows else _STOCK_SHARE
    return bool(job.search) and seconds <= max(_FEW_SECONDS, share * job.seconds_left)


def _wants_other_modes(contest: Contest, seconds_a_mode: float) -> bool:
    job, tuned, default = contest.job, contest.tuned, contest.trials[DEFAULT]
    has_failed = TUNED in contest.trials and not tuned
    if job.races_stock or has_failed or not default.is_running:
        return True
    if not job.search:
        return False
    is_close = not tuned or default.timing.call_seconds < _FAR_AHEAD * tuned.timing.call_seconds
    return 2 * seconds_a_mode <= job.seconds_left * (1 if is_close else _STOCK_SHARE)


def _failure_of(contest: Contest) -> ProfilerError:
    job, default = contest.job, contest.trials[DEFAULT]
    trials = [default, *contest.trials.values()]
    wrong = next((trial for trial in trials if trial.status == Status.WRONG), None)
    if wrong and job.source and contest.checker.reference:
        job.listener.step("Looking for the node where the error arises")
        case = contest.checker.failing_case(wrong)
        node = source_of_error(job.source, job.model, case, contest.session, job.folder / "nodes")
        return WrongModelError(
            f"IREE does not give {contest.checker.reference}'s values, so no model was written: "
            f"{wrong.reason}.{f' The error arises at {node}.' if node else ''}"
        )
    if default.build.failure:
        return ProfilerError(refusal(job.model, default.reason))
    return ProfilerError(
        f"it fails on the sample inputs: {default.reason}. Give it valid ones with --inputs."
    )
