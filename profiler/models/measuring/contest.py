"""Whole builds of one model, verified against its source and raced."""

from collections.abc import Mapping, Sequence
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
from ..checking.references import workloads_for
from ..model import MAIN
from ..planning.configs import Configs, for_a_model
from ..planning.planner import Planner
from ..rewriting.builds import DEFAULT, ModelBuilds
from ..signature import point_label, timed_points
from .job import Job

TUNED = "tuned"
_MAX_ROUNDS = 30
# Weights are written out as text, read back, and copied twice more.
_WRITTEN_BYTES_A_SECOND = 25e6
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
        self._has_stock_reference = False
        self._longest_build_seconds = 0.0

    def planner(self, entries: Sequence[TunedEntry] = ()) -> Planner:
        """Plan from these entries and the cost model, for the operations that can be verified."""
        memory = self.session.runner.runtime.memory_bytes
        parsed = list(map(for_a_model, entries))
        return Planner.of(Configs(self.session.target, parsed, guesses=True, memory_bytes=memory))

    def enter(self, programs: Mapping[str, Program]) -> None:
        for trial in self.session.build(programs):
            self.trials[trial.label] = trial
            self._longest_build_seconds = max(self._longest_build_seconds, trial.build.seconds)

    def take_reference(self) -> None:
        """Where the source has given no outputs, the first stock build that runs gives them."""
        functions = [name for name in self.workloads if name != MAIN or not self.reference]
        for trial in self.running():
            if self._has_stock_reference or trial.label == TUNED:
                continue
            try:
                for name in functions:
                    self._expect_outputs_of(replace(trial.kernel, function=name))
                self._has_stock_reference = True
            except KernelError as error:
                trial.timing.error = str(error)

    def _expect_outputs_of(self, kernel: Kernel) -> None:
        runner, name = self.session.runner, kernel.function
        workload = self.workloads[name]
        cases = [replace(c, expected=runner.call(kernel, list(c.inputs))) for c in workload.checks]
        self.workloads[name] = replace(workload, checks=cases)
        runner.use(self.workloads[name])
        if problem := runner.verify(kernel):
            raise ProfilerError(
                f"a second call of {name} does not repeat the first, so nothing could "
                f"be checked: {problem}. Pass its state in and out as arguments."
            )

    def check(self, trials: Sequence[Trial[str]] = ()) -> None:
        """Verify and calibrate these builds, or else those that are newly entered."""
        session = self.session
        new = [each for each in trials or self.running() if each.status == Status.UNVERIFIED]
        with session.exclusive():
            for name, workload in sorted(self.workloads.items(), key=lambda item: item[0] == MAIN):
                session.runner.use(workload)
                for trial in (each for each in new if each.is_running):
                    entry = Trial(name, replace(trial.kernel, function=name), trial.timing)
                    session.verify([entry])
                    trial.finding, trial.explanation = entry.finding, entry.explanation
            for trial in new:
                session.calibrate(trial)

    def is_right(self, trial: Trial[str]) -> bool:
        """Check a build that is not entered."""
        self.check([trial])
        return trial.is_running

    def failing_case(self, trial: Trial[str]) -> Case:
        """Find the first inputs of `main` on which a build is wrong."""
        *cases, last = self.workloads[MAIN].checks
        call = partial(self.session.runner.call, trial.kernel)
        return next((case for case in cases if mismatch(case, call(list(case.inputs)))), last)

    def running(self) -> list[Trial[str]]:
        return [trial for trial in self.trials.values() if trial.is_running]

    @property
    def seconds_to_finish(self) -> float:
        """Estimate how long it takes to build the tuned model, race it and deliver the winner."""
        a_round = sum(trial.timing.sample_cost for trial in self._stock_finalists())
        racing = (MIN_ROUNDS + 2) * 1.5 * a_round * len(self.workloads[MAIN].timed)
        writing = self.builds.weight_bytes / _WRITTEN_BYTES_A_SECOND
        return 1.5 * self._longest_build_seconds + writing + racing + self._seconds_to_deliver

    @property
    def _seconds_to_deliver(self) -> float:
        return 2 + self.builds.weight_bytes / _WRITTEN_BYTES_A_SECOND / 4

    def race(self) -> Verdict[str]:
        tuned, stock = [t for t in self.running() if t.label == TUNED], self._stock_finalists()
        fastest = min((trial.timing.call_seconds for trial in stock), default=0)
        is_plain = any(
            fastest > max(_FAR_BEHIND * t.timing.call_seconds, _LONG_SAMPLE_SECONDS) for t in tuned
        )
        deadline = self.session.clock() + self.job.seconds_left - self._seconds_to_deliver
        rounds = Rounds(_FEW_ROUNDS if is_plain else MIN_ROUNDS, _MAX_ROUNDS, deadline)
        allowance = allowance_for(self.job.options.budget)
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
