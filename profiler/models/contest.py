"""Whole builds of one model, verified against each other and raced."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..core.arrays import Array
from ..core.errors import ProfilerError
from ..core.program import Program
from ..executors.session import Session
from ..measure.evaluation import Rounds
from ..measure.runner import KernelError
from ..measure.statistics import MIN_ROUNDS
from ..measure.trial import Trial
from ..measure.verdict import Verdict, decide
from .samples import ArrayWorkload

TUNED = "tuned"
_MAX_ROUNDS = 30
_WEIGHT_BYTES_A_SECOND = 15e6
# A stock mode that is this much slower than another at first will not catch up.
_OUT_OF_THE_RUNNING = 1.5


class Contest:
    def __init__(self, session: Session, inputs: Sequence[Array]) -> None:
        self._session, self._workload = session, ArrayWorkload(inputs)
        self.trials: dict[str, Trial[str]] = {}

    def enter(self, programs: Mapping[str, Program]) -> None:
        self.trials |= {trial.label: trial for trial in self._session.build(programs)}

    def take_reference(self, relative_error: float) -> None:
        """The first build that runs says what is right."""
        for trial in self._running():
            try:
                expected = self._session.runner.call(trial.kernel, self._workload.inputs())
            except KernelError as error:
                trial.timing.error = str(error)
                continue
            self._workload = replace(self._workload, expected=expected, relative=relative_error)
            self._check()
            if not trial.is_running:
                raise ProfilerError(
                    "a second call does not repeat the first, so nothing could be checked: "
                    f"{trial.reason}."
                )
            return
        first = next(iter(self.trials.values()))
        if first.build.failure:
            raise ProfilerError(f"IREE cannot compile it: {first.reason}")
        raise ProfilerError(
            f"it fails on the sample inputs: {first.reason}. Give it valid ones with --inputs."
        )

    @property
    def expected(self) -> Sequence[Array]:
        return self._workload.expected

    @property
    def untuned_seconds(self) -> float:
        return self._running()[0].timing.call_seconds

    @property
    def seconds_to_finish(self) -> float:
        """About what it takes to build one more, check it and race."""
        build = max(trial.build.seconds for trial in self._running())
        a_round = sum(trial.timing.sample_cost for trial in self._stock_finalists())
        # Its weights are written out as text, read back, packed, and copied twice more.
        weights = max(trial.kernel.module.stat().st_size for trial in self._running())
        return 4 + 1.5 * build + weights / _WEIGHT_BYTES_A_SECOND + (MIN_ROUNDS + 4) * 1.5 * a_round

    def finish(self, deadline: float, allowance: float) -> Verdict[str]:
        self._check()
        tuned = [trial for trial in self._running() if trial.label == TUNED]
        rounds = Rounds(MIN_ROUNDS, _MAX_ROUNDS, deadline)
        with self._session.exclusive():
            verdict = decide(self._session, tuned, self._stock_finalists(), rounds, allowance)
        if verdict is None or verdict.best_stock is None:
            raise ProfilerError("every stock build of it failed while it was timed.")
        return verdict

    def _running(self) -> list[Trial[str]]:
        return [trial for trial in self.trials.values() if trial.is_running]

    def _stock_finalists(self) -> list[Trial[str]]:
        """The default, and those that may be the best."""
        stock = [trial for trial in self._running() if trial.label != TUNED]
        limit = _OUT_OF_THE_RUNNING * min((t.timing.call_seconds for t in stock), default=0)
        return [t for t in stock if t.label == "default" or t.timing.call_seconds <= limit]

    def _check(self) -> None:
        """Verify and calibrate those that are new."""
        self._session.runner.use(self._workload)
        with self._session.exclusive():
            self._session.verify(self._running())
            for trial in self._running():
                self._session.calibrate(trial)
