"""The race that a user cares about: the delivered build against what they run today."""

from dataclasses import replace
from statistics import geometric_mean

from ...core.errors import ProfilerError
from ...measure.evaluation import Rounds
from ...measure.statistics import MIN_ROUNDS
from ...measure.timing import Timing
from ...measure.trial import Trial
from ..model import MAIN
from ..result import ModelTiming
from ..rewriting.builds import DEFAULT
from ..samples import ModelWorkload
from ..signature import point_label, timed_points
from .contest import Contest

_MOST_ROUNDS, _SECONDS = 15, 1.5
# A round that takes longer than this is run only a few times.
_LONG_ROUND_SECONDS, _FEW_ROUNDS = 0.7, 3


def race_baseline(contest: Contest, winner: Trial[str]) -> tuple[str, list[ModelTiming]]:
    """Race the winner at each timed size, and return the baseline's name and the times.

    A winner that had no other race gets its samples from this one.
    """
    session, job = contest.session, contest.job
    baseline, timings, samples = _baseline(contest, winner), [], []
    points = timed_points(job.model.inputs, job.typical)
    for point, arrays in zip(points, contest.checker.workloads[MAIN].timed, strict=True):
        ours = _untimed(winner)
        theirs = _untimed(baseline) if baseline else None
        field = [ours, theirs] if theirs else [ours]
        session.runner.use(ModelWorkload([arrays]))
        with session.exclusive():
            for trial in field:
                session.calibrate(trial)
            is_long = sum(trial.timing.sample_cost for trial in field) > _LONG_ROUND_SECONDS
            deadline = session.clock() + _SECONDS / len(points)
            session.race(
                field, Rounds(_FEW_ROUNDS if is_long else MIN_ROUNDS, _MOST_ROUNDS, deadline)
            )
        if not ours.is_running:
            raise ProfilerError(f"its {winner.label} build failed while timed: {ours.reason}")
        if theirs and not theirs.is_running:
            contest.notes.append(f"{theirs.label} could not be timed: {theirs.reason}")
            baseline = None
        speedup = ours.speedup_over(theirs)
        baseline_ms = theirs.timing.seconds * 1e3 if theirs and speedup else None
        label = point_label(job.model.inputs, point)
        timings.append(ModelTiming(label, ours.timing.seconds * 1e3, baseline_ms, speedup))
        samples.append(ours.timing.samples)
    if not winner.timing.samples:
        winner.timing.samples = [geometric_mean(each) for each in zip(*samples, strict=False)]
    if not baseline:
        return "", [replace(each, baseline_ms=None, speedup=None) for each in timings]
    return baseline.label, timings


def _baseline(contest: Contest, winner: Trial[str]) -> Trial[str] | None:
    job, default = contest.job, contest.trials.get(DEFAULT)
    if job.source and contest.can_race_source:
        try:
            rival = job.source.rival(job.folder, contest.session.target.threads)
            return Trial.of(contest.checker.reference, rival)
        except ProfilerError as error:
            contest.notes.append(f"{contest.checker.reference} could not be timed: {error}")
    if default and default.is_running and winner.label != DEFAULT:
        return replace(default, label="IREE's default")
    return None


def _untimed(trial: Trial[str]) -> Trial[str]:
    """Each size needs a calibration of its own."""
    return replace(trial, timing=Timing(trial.timing.rival))
