"""Whole builds of one model, verified against its source and raced."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf

from ...core.errors import ProfilerError, error_context
from ...core.program import Program, Status
from ...executors.session import Session
from ...measure.evaluation import Rounds
from ...measure.kernel import Kernel
from ...measure.runner import KernelError
from ...measure.statistics import MIN_ROUNDS
from ...measure.trial import Trial
from ...measure.verdict import Verdict, allowance_for, decide
from ...measure.verify import mismatch
from ...operations.cases import Case
from ...results.tuned_json import TunedEntry
from ..checking.references import (
    expecting,
    largest_error,
    with_reference,
    with_sensitivity,
    workloads_for,
)
from ..model import MAIN
from ..planning.planner import Planner
from ..rewriting.builds import DEFAULT, ModelBuilds
from ..samples import Reference, nudged
from ..signature import point_label, timed_points
from .job import Job

TUNED = "tuned"
_MAX_ROUNDS = 30
_DELIVERED_BYTES_A_SECOND = 100e6
# The race with the baseline and the profile take about this long, besides their longest calls.
_SECONDS_TO_REPORT = 3
_CHALLENGE_SECONDS = 1.0
# Verifying the IR after each pass takes a third of a build. Our build's values are checked instead.
_NO_VERIFIER = "--verify=false"
# A stock mode that is this much slower than another at first will not catch up.
_OUT_OF_THE_RUNNING = 1.5
# Builds that are this far apart need no race to tell them apart, if one would take long.
_FAR_BEHIND, _LONG_SAMPLE_SECONDS, _FEW_ROUNDS = 3, 0.5, 2


class Contest:
    """Every entry point of a build is checked, and `main` is raced."""

    def __init__(self, session: Session, job: Job) -> None:
        if job.packaging.keeps_weights_outside and not session.runner.is_local:
            raise ProfilerError("parameter files are not sent to a cluster. Drop --scheduler.")
        self.session, self.job = session.for_models(), job
        packaging = replace(job.packaging, can_read_files=session.runner.is_local)
        self.builds = ModelBuilds(job.model, job.folder, self.session.compiler, packaging)
        with error_context(job.model.name):
            self.workloads = workloads_for(self.builds, job.samples, job.typical)
        self.trials: dict[str, Trial[str]] = {}
        self.reference = ""
        """The source's runtime, if that has given the outputs that `main` is checked against."""
        self.notes = [
            f"{name} is kept, and neither tuned nor checked: its inputs are not all tensors "
            "of known sizes"
            for name, inputs in job.model.others.items()
            if inputs is None
        ]
        self._stock_reference: Kernel | None = None
        self._knows_sensitivity = False
        self.checking_seconds = 0.0
        """The last check of whole builds took this long."""
        self._building_seconds = 0.0
        self._began = job.stopwatch.seconds

    @property
    def tuned(self) -> Trial[str] | None:
        """Return our own build, unless there is none or it has failed."""
        return next((trial for trial in self.running() if trial.label == TUNED), None)

    @property
    def has_expected_outputs(self) -> bool:
        return bool(self.reference or self._stock_reference)

    @property
    def can_race_source(self) -> bool:
        runner, source = self.session.runner, self.job.source
        runs_as_deployed = bool(source and source.runtime and source.runtime == self.reference)
        return runs_as_deployed and runner.is_local and bool(runner.runtime.cpus)

    def planner(self, entries: Sequence[TunedEntry] = ()) -> Planner:
        """Plan with these entries too, for the operations that there is the memory to verify."""
        memory = self.session.runner.runtime.memory_bytes
        return self.job.known.updated(entries).planner(self.session.target, memory)

    def run_source(self) -> None:
        """Make the source's outputs those that `main` is expected to give."""
        if not self.job.source:
            return
        try:
            with self.job.source as source:
                self.workloads[MAIN], self.reference = with_reference(self.workloads[MAIN], source)
        except ProfilerError as error:
            cause = str(error).rstrip(".")
            self.notes.append(f"it is not checked against its source, since {cause}")

    def enter_tuned(self, program: Program) -> None:
        """With nothing replaced, a search leaves the contest to IREE's stock modes."""
        if program.evidence or not self.job.search:
            self.trials[TUNED] = self._built(program)
        self._building_seconds = self.job.stopwatch.seconds - self._began

    def _built(self, program: Program) -> Trial[str]:
        quick = replace(program, flags=(*program.flags, _NO_VERIFIER))
        (trial,) = self.session.build({TUNED: quick})
        if trial.build.failure:  # The verifier names the true cause.
            (trial,) = self.session.build({TUNED: program})
        return replace(trial, program=program)

    def challenge(self, program: Program) -> bool:
        """Make this program the tuned build, unless it is wrong or is shown to be slower."""
        holder, challenger = self.trials[TUNED].reset(), self._built(program)
        if not self.is_right(challenger):
            self.notes.append(f"the search's build is left out: {challenger.reason}")
            return False
        rounds = Rounds(MIN_ROUNDS, _MAX_ROUNDS, self.session.clock() + _CHALLENGE_SECONDS)
        with self.session.exclusive():
            self.session.race([holder, challenger], rounds)
        gain = holder.speedup_over(challenger)
        if not challenger.is_running or (gain and gain.is_faster):
            self.notes.append("the search's winners were slower in the model, and are not used")
            return False
        self.trials[TUNED] = challenger.reset()
        return True

    def enter_stock(self, programs: Mapping[str, Program]) -> None:
        """Build and check stock modes. The first that runs gives the outputs that no source did."""
        functions = [name for name in self.workloads if name != MAIN or not self.reference]
        for trial in self.session.build(programs):
            self.trials[trial.label] = trial
            if trial.is_running and not self._stock_reference:
                try:
                    for name in functions:
                        self._expect_outputs_of(replace(trial.kernel, function=name))
                    self._stock_reference = trial.kernel
                except KernelError as error:
                    trial.timing.error = str(error)
        if self.has_expected_outputs:
            self.check()

    def _expect_outputs_of(self, kernel: Kernel) -> None:
        runner, name = self.session.runner, kernel.function
        workload = self.workloads[name]
        outputs = [runner.call(kernel, list(case.inputs)) for case in workload.checks]
        with suppress(KernelError):  # The model may refuse inputs that we varied.
            outputs += [runner.call(kernel, list(case.inputs)) for case in workload.varied]
        self.workloads[name] = expecting(workload, Reference("IREE", outputs))
        runner.use(self.workloads[name])
        if problem := runner.verify(kernel):
            raise ProfilerError(
                f"a second call of {name} does not repeat the first, so nothing could "
                f"be checked: {problem}. Pass its state in and out as arguments."
            )

    def check(self, trials: Sequence[Trial[str]] = ()) -> None:
        """Verify and calibrate these builds, or else those that are newly entered."""
        began = self.job.stopwatch.seconds
        new = [each for each in trials or self.running() if each.status == Status.UNVERIFIED]
        self._verify(new)
        self.checking_seconds = self.job.stopwatch.seconds - began
        wrong = [trial for trial in new if trial.status == Status.WRONG]
        if wrong and not self._knows_sensitivity and self._allow_for_sensitivity():
            for trial in wrong:
                trial.finding = Status.UNVERIFIED
            self._verify(wrong)

    def _verify(self, trials: Sequence[Trial[str]]) -> None:
        session = self.session
        with session.exclusive():
            for name, workload in sorted(self.workloads.items(), key=lambda item: item[0] == MAIN):
                session.runner.use(workload)
                for trial in (each for each in trials if each.is_running):
                    entry = Trial(name, replace(trial.kernel, function=name), trial.timing)
                    session.verify([entry])
                    trial.finding, trial.explanation = entry.finding, entry.explanation
            for trial in trials:
                session.calibrate(trial)

    def _allow_for_sensitivity(self) -> bool:
        """Widen the tolerance if rounding alone moves the reference's outputs past it, and tell
        whether it does. Two right builds of a deep model can differ that much."""
        self._knows_sensitivity, workload = True, self.workloads[MAIN]
        if workload.checks[0].spread:
            return False
        calls = [list(map(nudged, case.inputs)) for case in workload.checks]
        try:
            if self.job.source and self.reference:
                with self.job.source as source:
                    moved = source.nudged_outputs(calls)
            else:
                assert self._stock_reference
                moved = [self.session.runner.call(self._stock_reference, each) for each in calls]
        except (ProfilerError, KernelError):
            return False
        checks = with_sensitivity(workload.checks, moved)
        usual, needed = workload.checks[0].relative, max(case.relative for case in checks)
        if needed <= usual:
            return False
        self.workloads[MAIN] = replace(workload, checks=checks)
        self.notes.append(
            f"the tolerance is up to {needed:.0e}, not {usual:.0e}, since the reference's own "
            "outputs are that sensitive to rounding on these inputs"
        )
        return True

    def is_right(self, trial: Trial[str]) -> bool:
        """Check a build that is not entered."""
        self.check([trial])
        return trial.is_running

    def failing_case(self, trial: Trial[str]) -> Case:
        """Find the first inputs of `main` on which a build is wrong."""
        *cases, last = self.workloads[MAIN].checks
        call = partial(self.session.runner.call, trial.kernel)
        return next((case for case in cases if mismatch(case, call(list(case.inputs)))), last)

    def largest_error(self, trial: Trial[str]) -> float:
        call, cases = partial(self.session.runner.call, trial.kernel), self.workloads[MAIN].checks
        return max(largest_error(call(list(case.inputs)), case.expected) for case in cases)

    def running(self) -> list[Trial[str]]:
        return [trial for trial in self.trials.values() if trial.is_running]

    @property
    def seconds_to_race(self) -> float:
        """Estimate how long the fewest rounds of the builds that are entered take."""
        finalists = [*filter(None, [self.tuned]), *self._stock_finalists()]
        sizes = len(self.workloads[MAIN].timed)
        return (MIN_ROUNDS + 2) * sizes * sum(trial.timing.sample_cost for trial in finalists)

    @property
    def seconds_to_finish(self) -> float:
        """Estimate how long it takes to build, check, race and deliver a new plan."""
        rebuilding = self._building_seconds + self.checking_seconds + _CHALLENGE_SECONDS
        return rebuilding + 2 * self.seconds_to_race + self._seconds_to_deliver

    @property
    def _seconds_to_deliver(self) -> float:
        writing = self.builds.weight_bytes / _DELIVERED_BYTES_A_SECOND
        return _SECONDS_TO_REPORT + self.checking_seconds + self.seconds_to_race + writing

    def race(self) -> Verdict[str]:
        """Race our build with the stock modes. If it is alone, it wins with no race."""
        tuned, stock = [t for t in self.running() if t.label == TUNED], self._stock_finalists()
        if not stock and self.job.races_baseline:
            return Verdict(tuned[0], None, None)
        self.session.runner.use(self.workloads[MAIN])
        fastest = min((trial.timing.call_seconds for trial in stock), default=0)
        is_plain = any(
            fastest > max(_FAR_BEHIND * t.timing.call_seconds, _LONG_SAMPLE_SECONDS) for t in tuned
        )
        deadline = self.session.clock() + self.job.seconds_left - self._seconds_to_deliver
        rounds = Rounds(_FEW_ROUNDS if is_plain else MIN_ROUNDS, _MAX_ROUNDS, deadline)
        allowance = allowance_for(self.job.budget)
        plain_lead = _FAR_BEHIND / 2 if is_plain else inf
        with self.session.exclusive():
            verdict = decide(self.session, tuned, stock, rounds, allowance, (), plain_lead)
        if verdict is None:
            reasons = "; ".join(f"{name}: {trial.reason}" for name, trial in self.trials.items())
            raise ProfilerError(f"no build of it works ({reasons}).")
        return verdict

    def times_by_size(self) -> dict[str, dict[str, float]]:
        """For a model with dynamic shapes, time each raced build at each size, in ms."""
        runner, inputs = self.session.runner, self.job.model.inputs
        labels = [point_label(inputs, point) for point in timed_points(inputs, self.job.typical)]
        runner.use(self.workloads[MAIN])
        found = {}
        for trial in self.running():
            if labels[0] and runner.is_local and trial.timing.samples:
                runner.sample(trial.kernel, 1, warm_up=True)
                pairs = zip(labels, runner.size_seconds(), strict=True)
                found[trial.label] = {label: seconds * 1e3 for label, seconds in pairs}
        return found

    def _stock_finalists(self) -> list[Trial[str]]:
        """Return the default, and the other modes that may be the best."""
        stock = [trial for trial in self.running() if trial.label != TUNED]
        limit = _OUT_OF_THE_RUNNING * min((t.timing.call_seconds for t in stock), default=0)
        return [t for t in stock if t.label == DEFAULT or t.timing.call_seconds <= limit]
