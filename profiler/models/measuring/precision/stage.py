"""From a checked exact build to a checked narrow one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ....core.errors import ProfilerError
from ....core.program import Status
from ....core.target import Target
from ....measure.kernel import Kernel
from ....measure.statistics import Speedup
from ....measure.trial import Trial
from ...checking.narrowed import AsWritten, allowing_for_rounding
from ...model import MAIN
from ...narrowing.edits import narrow
from ...narrowing.groups import Group, groups_in
from ...narrowing.plans import (
    is_stale,
    plan_of,
    remarks_on,
    reused_plan,
    stale_plan_error,
    uniform_plan,
)
from ...planning.precision import AUTO, Form, PrecisionPlan
from ...result import ModelPrecision, ModelProfile
from ...rewriting.builds import Rewritten
from ..contest import NARROWED, TUNED, Contest
from ..job import Job
from ..profiling import profile_in
from .account import described_parts, described_trials, exact_shares, savings
from .bench import Bench, Edit
from .mixtures import backed_off, in_effect
from .trying import Switchboard


def unmeasured_plan(job: Job, groups: Sequence[Group], target: Target) -> PrecisionPlan:
    """Make the plan of a build that runs nothing."""
    if job.precision.mode:
        return uniform_plan(job.precision.mode, groups, target, job.known.allows_winograd)
    assert job.known.precision
    plan = reused_plan(job.known.precision, groups, target)
    if is_stale(plan, groups):
        raise stale_plan_error()
    return plan


class PrecisionStage:
    def __init__(
        self,
        contest: Contest,
        exact: Rewritten,
        rewrite: Callable[[PrecisionPlan], Rewritten],
        rewrite_for_bench: Callable[[Edit, str], Rewritten],
    ) -> None:
        self._contest, self._job, self._rewrite = contest, contest.job, rewrite
        self._exact, self._exact_trial = exact, contest.trials[TUNED]
        self._exact_profile: ModelProfile | None = None
        self._bench = Bench(contest, rewrite_for_bench)
        self._graph = contest.builds.graph()  # The groups' ops live as long as it does.
        self._groups = groups_in(self._graph)
        self._exact_workload = contest.checker.workloads[MAIN]
        self._switchboard: Switchboard | None = None
        self._errors: dict[Kernel, float] = {}
        self._speedups: dict[Kernel, Speedup | None] = {}
        self._mode = self._job.precision.mode or ""
        self._bound = self._job.precision.bound

    def run(self) -> Rewritten:
        """Make the narrowed build the contest's tuned one, unless it fails, and return that."""
        contest = self._contest
        self._exact_profile = profile_in(contest, self._exact_trial, self._exact)
        if self._mode == AUTO and self._bound is not None:
            return self._searched(self._bound)
        plan = self._fixed_plan()
        contest.notes += remarks_on(plan, contest.session.target)
        if not plan.forms:
            return self._exact
        ours, trial = self._checked(plan)
        if trial.is_running and (problem := self._past_bound(trial)):
            raise ProfilerError(
                f"with the plan in --tuned, {problem}. Give --precision=auto again."
            )
        return self._adopted(ours, trial)

    def _fixed_plan(self) -> PrecisionPlan:
        groups, target, known = self._groups, self._contest.session.target, self._job.known
        if self._mode:
            plan = uniform_plan(self._mode, groups, target, known.allows_winograd)
        else:
            assert known.precision
            plan = reused_plan(known.precision, groups, target)
            self._mode = plan.mode
            # The bound is on a mean of the L2 error, which one sample does not give.
            if self._bench.choosing and not self._job.precision.metric:
                self._bound = plan.max_error
            if not is_stale(plan, groups):
                return plan
            if not self._bench.choosing:
                raise stale_plan_error()
        forms = plan.forms
        own = {place: groups[place] for place, form in forms.items() if form == Form.INT8}
        fitted = plan_of(plan.mode, groups, forms, self._bench.calibrations(own))
        return replace(fitted, max_error=plan.max_error)

    def _searched(self, bound: float) -> Rewritten:
        contest, groups, target = self._contest, self._groups, self._contest.session.target
        every = ((place, group.forms_for(AUTO, target)) for place, group in enumerate(groups))
        if not (options := {place: forms for place, forms in every if forms}):
            contest.notes.append("it has no product of f32 with fixed weights that can be narrowed")
            return self._exact
        own = {place: groups[place] for place, forms in options.items() if Form.INT8 in forms}
        calibrations = self._bench.calibrations(own)
        self._switchboard = Switchboard(self._bench, options, calibrations)
        mixture = self._switchboard.best_mixture(bound)
        while mixture:
            forms = {step.place: step.form for step in in_effect(mixture)}
            plan = plan_of(AUTO, groups, forms, calibrations)
            max_error = None if self._job.precision.metric else bound
            ours, trial = self._checked(replace(plan, max_error=max_error))
            if not trial.is_running or not self._past_bound(trial):
                return self._adopted(ours, trial)
            mixture = backed_off(mixture, self._error(trial) or 0, bound)
        contest.checker.workloads[MAIN] = self._exact_workload
        contest.notes.append("no narrower part saves time within --max-error, so all stay exact")
        return self._exact

    def _checked(self, plan: PrecisionPlan) -> tuple[Rewritten, Trial[str]]:
        contest, checker, builds = self._contest, self._contest.checker, self._contest.builds
        self._job.listener.step("Building the narrowed model")
        ours = self._rewrite(plan)
        trial = contest.built(ours.program)
        if trial.is_running:
            self._job.listener.step("Checking the narrowed model")
            checker.workloads[MAIN] = allowing_for_rounding(
                self._exact_workload,
                partial(contest.session.runner.call, trial.kernel),
                AsWritten(lambda: narrow(plan, builds.graph()), builds, contest.session),
            )
            checker.check([trial])
        return ours, trial

    def _adopted(self, ours: Rewritten, trial: Trial[str]) -> Rewritten:
        contest, began = self._contest, self._job.stopwatch.seconds
        gain = self._speedup(trial) if trial.is_running else None
        is_slower = bool(gain and not gain.is_faster and not gain.is_tie)
        if not trial.is_running:
            contest.trials[NARROWED] = trial
        elif is_slower and self._switchboard:
            contest.notes.append("the narrowed build was slower, so all parts stay exact")
        else:
            if is_slower:
                contest.notes.append(f"the narrowed build runs at {gain} the exact one's speed")
            contest.trials[TUNED] = trial.reset()
            contest.further_check = self._keep_to_bound
            contest.further_seconds = self._job.stopwatch.seconds - began + self._judging_seconds
            return ours
        contest.checker.workloads[MAIN] = self._exact_workload
        return self._exact

    def _speedup(self, trial: Trial[str]) -> Speedup | None:
        if trial.kernel not in self._speedups:
            self._speedups[trial.kernel] = self._contest.speedup_of(trial, self._exact_trial)
        return self._speedups[trial.kernel]

    @property
    def _judging_seconds(self) -> float:
        return len(self._bench.judging) * self._exact_trial.timing.call_seconds

    def _error(self, trial: Trial[str]) -> float | None:
        """Return a build's mean error on the samples that judge, if there are any."""
        if self._bench.judging and trial.kernel not in self._errors:
            losses = self._bench.losses(trial, self._bench.judging, self._job.precision.metric)
            self._errors[trial.kernel] = losses.mean
        return self._errors.get(trial.kernel)

    def _past_bound(self, trial: Trial[str]) -> str:
        if self._bound is None or (error := self._error(trial)) is None or error <= self._bound:
            return ""
        return f"its error is {error:.3g}, past the bound of {self._bound:.3g}"

    def _keep_to_bound(self, trial: Trial[str]) -> None:
        if problem := self._past_bound(trial):
            trial.finding, trial.explanation = Status.WRONG, problem

    def account(
        self, ours: Rewritten, final: Trial[str], profile: ModelProfile | None
    ) -> ModelPrecision:
        """Describe the build that is delivered. `profile` is its own."""
        plan = ours.plan.precision if final.label == TUNED else None
        bench, board = self._bench, self._switchboard
        shares = exact_shares(self._groups, self._exact.plan, self._exact_profile)
        speedup = self._speedup(final) if plan else None
        saved_ms = savings(ours.plan, profile, speedup.ratio, shares) if speedup and profile else {}
        return ModelPrecision(
            self._mode,
            described_parts(self._groups, plan.forms if plan else {}, saved_ms, board),
            self._bound,
            error=self._error(final) if plan else 0.0,
            is_metric=self._job.precision.metric is not None,
            choosing_samples=len(bench.choosing),
            judging_samples=len(bench.judging),
            speedup_vs_exact=speedup,
            trials=described_trials(board, shares) if board else (),
        )
