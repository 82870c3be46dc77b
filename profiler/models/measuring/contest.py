"""Compiling and racing the whole builds of one model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import inf

from ...core.errors import ProfilerError, error_context
from ...core.program import Program
from ...executors.session import Session
from ...measure.evaluation import Rounds
from ...measure.kernel import Kernel
from ...measure.statistics import MIN_ROUNDS, Speedup
from ...measure.trial import Trial
from ...measure.verdict import Verdict, allowance_for, decide
from ...results.tuned_json import TunedEntry
from ..checking.references import workloads_for
from ..checking.whole import ModelChecker
from ..model import MAIN
from ..planning.planner import Planner
from ..result import ModelProfile
from ..rewriting.builds import DEFAULT, ModelBuilds
from ..signature import point_label, timed_points
from .job import Job

TUNED, NARROWED = "tuned", "narrowed"
_MAX_ROUNDS = 30
_LARGE_BYTES = 512 << 20
_DELIVERED_BYTES_A_SECOND = 100e6
# The race with the baseline and the profile take about this long, besides their longest calls.
_SECONDS_TO_REPORT = 3
_CHALLENGE_SECONDS = 1.0
# Verifying the IR after each pass takes a third of a build. Our build's values are checked instead.
_NO_VERIFIER = "--verify=false"
# A stock mode that is this much slower than another at first will not catch up.
_SLOWEST_FINALIST = 1.5
# Builds that are this far apart need no race to tell them apart, if one would take long.
_FAR_BEHIND, _LONG_SAMPLE_SECONDS, _FEW_ROUNDS = 3, 0.5, 2


class Contest:
    """A contest collects the builds that are entered, and races their `main`."""

    def __init__(self, session: Session, job: Job) -> None:
        if job.packaging.keeps_weights_outside and not session.runner.is_local:
            raise ProfilerError("parameter files are not sent to a cluster. Drop --scheduler.")
        self.session = session.for_models()
        packaging = replace(job.packaging, can_read_files=session.runner.is_local)
        self.builds = ModelBuilds(job.model, job.folder, self.session.compiler, packaging)
        self.job = job = replace(job, model=self.builds.model)
        self.trials: dict[str, Trial[str]] = {}
        self.notes = [
            f"{name} is kept, and neither tuned nor checked: its inputs are not all tensors "
            "of known sizes"
            for name, inputs in job.model.others.items()
            if inputs is None
        ]
        with error_context(job.model.name):
            workloads = workloads_for(self.builds, job.samples, job.typical)
        self.checker = ModelChecker(
            self.session, workloads, job.source, self.notes.append, job.model
        )
        self.further_check: Callable[[Trial[str]], None] = lambda trial: None
        """This may find a challenger wrong that the checker passed."""
        self.further_seconds = 0.0
        """That check, and describing a new build's precision, take this long."""
        self.stock_mode = job.known.stock_mode
        """Plans leave to this mode of IREE's what no recipe takes."""
        self.profiles: dict[Kernel, ModelProfile] = {}
        """These builds need not be profiled again when they are delivered."""
        self._building_seconds = 0.0
        self._began = job.stopwatch.seconds

    @property
    def tuned(self) -> Trial[str] | None:
        """Return our own build, unless there is none or it has failed."""
        return next((trial for trial in self.running() if trial.label == TUNED), None)

    @property
    def is_large(self) -> bool:
        """If so, steps that each hold the weights take turns, which saves memory and costs time."""
        return self.builds.weight_bytes >= _LARGE_BYTES

    @property
    def can_race_source(self) -> bool:
        runner, source = self.session.runner, self.job.source
        runs_as_deployed = bool(
            source and source.runtime and source.runtime == self.checker.reference
        )
        return runs_as_deployed and runner.is_local and bool(runner.runtime.cpus)

    def planner(
        self, entries: Sequence[TunedEntry] = (), read_otherwise: frozenset[str] = frozenset()
    ) -> Planner:
        """Plan with these entries too, for the operations that there is the memory to verify."""
        memory = self.session.runner.runtime.memory_bytes
        known = replace(self.job.known.updated(entries), stock_mode=self.stock_mode)
        known = replace(known, read_otherwise=known.read_otherwise | read_otherwise)
        return known.planner(self.session.target, memory)

    def enter_tuned(self, program: Program) -> None:
        """With nothing replaced, a search leaves the contest to IREE's stock modes."""
        if program.evidence or not self.job.search:
            self.trials[TUNED] = self.built(program)
        self._building_seconds = self.job.stopwatch.seconds - self._began

    def built(self, program: Program) -> Trial[str]:
        quick = replace(program, flags=(*program.flags, _NO_VERIFIER))
        (trial,) = self.session.build({TUNED: quick})
        if trial.build.failure:  # The verifier names the true cause.
            (trial,) = self.session.build({TUNED: program})
        return replace(trial, program=program)

    def challenge(
        self, program: Program, *, must_win: bool = False, what: str = "the search's build"
    ) -> bool:
        """Make this program the tuned build, unless it is wrong or is shown to be slower, or is not
        shown to be faster where it `must_win`."""
        if self.checker.is_right(challenger := self.built(program)):
            self.further_check(challenger)
        if not challenger.is_running:
            self.notes.append(f"{what} is left out: {challenger.reason}")
            return False
        gain = self.speedup_of(self.trials[TUNED], challenger)
        if must_win and (not gain or gain.is_faster or gain.is_tie):
            return False
        if not gain or gain.is_faster:
            self.notes.append("the search's winners were slower in the model, and are not used")
            return False
        self.trials[TUNED] = challenger.reset()
        return True

    def speedup_of(self, ours: Trial[str], other: Trial[str]) -> Speedup | None:
        """Race two builds briefly, apart from their own samples. Return None if either fails."""
        ours, other = ours.reset(), other.reset()
        rounds = Rounds(MIN_ROUNDS, _MAX_ROUNDS, self.session.clock() + _CHALLENGE_SECONDS)
        self.session.runner.use(self.checker.workloads[MAIN])
        with self.session.exclusive():
            self.session.race([ours, other], rounds)
        return ours.speedup_over(other)

    def enter_stock(self, programs: Mapping[str, Program]) -> None:
        """Build and check stock modes. The first that runs gives the outputs that no source did."""
        trials = self.session.build(programs)
        self.trials |= {trial.label: trial for trial in trials}
        self.checker.take_reference(trials)
        if self.checker.has_expected_outputs:
            self.checker.check(self.running())

    def running(self) -> list[Trial[str]]:
        return [trial for trial in self.trials.values() if trial.is_running]

    @property
    def seconds_to_race(self) -> float:
        """Estimate how long the fewest rounds of the builds that are entered take."""
        finalists = [*filter(None, [self.tuned]), *self._stock_finalists()]
        sizes = len(self.checker.workloads[MAIN].timed)
        return (MIN_ROUNDS + 2) * sizes * sum(trial.timing.sample_cost for trial in finalists)

    @property
    def seconds_to_finish(self) -> float:
        """Estimate how long it takes to build, check, race and deliver a new plan."""
        rebuilding = self._building_seconds + self.checker.seconds + _CHALLENGE_SECONDS
        return (
            rebuilding + self.further_seconds + 2 * self.seconds_to_race + self._seconds_to_deliver
        )

    @property
    def _seconds_to_deliver(self) -> float:
        writing = self.builds.weight_bytes / _DELIVERED_BYTES_A_SECOND
        return _SECONDS_TO_REPORT + self.checker.seconds + self.seconds_to_race + writing

    def race(self) -> Verdict[str]:
        """Race our build with the stock modes. If it is alone, it wins with no race."""
        tuned, stock = [t for t in self.running() if t.label == TUNED], self._stock_finalists()
        if not stock and self.job.races_baseline:
            return Verdict(tuned[0], None, None)
        self.session.runner.use(self.checker.workloads[MAIN])
        fastest = min((trial.timing.call_seconds for trial in stock), default=0)
        has_clear_winner = any(
            fastest > max(_FAR_BEHIND * t.timing.call_seconds, _LONG_SAMPLE_SECONDS) for t in tuned
        )
        deadline = self.session.clock() + self.job.seconds_left - self._seconds_to_deliver
        rounds = Rounds(_FEW_ROUNDS if has_clear_winner else MIN_ROUNDS, _MAX_ROUNDS, deadline)
        allowance = allowance_for(self.job.budget)
        decisive_ratio = _FAR_BEHIND / 2 if has_clear_winner else inf
        with self.session.exclusive():
            verdict = decide(self.session, tuned, stock, rounds, allowance, (), decisive_ratio)
        if verdict is None:
            reasons = "; ".join(f"{name}: {trial.reason}" for name, trial in self.trials.items())
            raise ProfilerError(f"no build of it works ({reasons}).")
        return verdict

    def times_by_size(self) -> dict[str, dict[str, float]]:
        """For a model with dynamic shapes, time each raced build at each size, in ms."""
        runner, inputs = self.session.runner, self.job.model.inputs
        labels = [point_label(inputs, point) for point in timed_points(inputs, self.job.typical)]
        runner.use(self.checker.workloads[MAIN])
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
        limit = _SLOWEST_FINALIST * min((t.timing.call_seconds for t in stock), default=0)
        return [t for t in stock if t.label == DEFAULT or t.timing.call_seconds <= limit]
