"""Whole builds of one model, verified against its source and raced."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from math import inf

from ..core.errors import ProfilerError
from ..core.program import Program, Status
from ..executors.session import Session
from ..measure.evaluation import Rounds
from ..measure.runner import KernelError
from ..measure.statistics import MIN_ROUNDS
from ..measure.trial import Trial
from ..measure.verdict import Verdict, decide
from .model import MAIN
from .samples import ModelWorkload

TUNED, DEFAULT = "tuned", "default"
_MAX_ROUNDS = 30
# A stock mode that is this much slower than another at first will not catch up.
_OUT_OF_THE_RUNNING = 1.5
# Builds that are this far apart need no race to tell them apart, if one would take long.
_FAR_BEHIND, _LONG_SAMPLE_SECONDS, _FEW_ROUNDS = 3, 0.5, 2


class Contest:
    def __init__(self, session: Session, workloads: Mapping[str, ModelWorkload]) -> None:
        """There is a workload for each entry point. That of `main` is raced."""
        self._session, self.workloads = session, dict(workloads)
        self.trials: dict[str, Trial[str]] = {}

    def enter(self, programs: Mapping[str, Program]) -> None:
        self.trials |= {trial.label: trial for trial in self._session.build(programs)}

    def take_reference(self, functions: Iterable[str]) -> None:
        """For those entry points, the first build that runs says what is right."""
        runner, problem = self._session.runner, ""
        for trial in self.running():
            try:
                for name in functions:
                    kernel, workload = replace(trial.kernel, function=name), self.workloads[name]
                    cases = [
                        replace(c, expected=runner.call(kernel, list(c.inputs)))
                        for c in workload.checks
                    ]
                    self.workloads[name] = replace(workload, checks=cases)
                    runner.use(self.workloads[name])
                    if problem := runner.verify(kernel):
                        raise ProfilerError(
                            f"a second call of {name} does not repeat the first, so nothing could "
                            f"be checked: {problem}. Pass its state in and out as arguments."
                        )
                return
            except KernelError as error:
                trial.timing.error = str(error)

    def check(self) -> None:
        """Verify and calibrate those that are new."""
        session, new = self._session, [t for t in self.running() if t.status == Status.UNVERIFIED]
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
        """For one that is not entered."""
        with self._session.exclusive():
            self._session.runner.use(self.workloads[MAIN])
            self._session.verify([trial])
        return trial.is_running

    def running(self) -> list[Trial[str]]:
        return [trial for trial in self.trials.values() if trial.is_running]

    @property
    def seconds_to_race(self) -> float:
        a_round = sum(trial.timing.sample_cost for trial in self._stock_finalists())
        sizes = len(self.workloads[MAIN].timed)
        return (MIN_ROUNDS + 2) * 1.5 * a_round * sizes

    def finish(self, deadline: float, allowance: float) -> Verdict[str]:
        self.check()
        tuned, stock = [t for t in self.running() if t.label == TUNED], self._stock_finalists()
        fastest = min((trial.timing.call_seconds for trial in stock), default=0)
        rounds = Rounds(MIN_ROUNDS, _MAX_ROUNDS, deadline)
        is_plain = any(
            fastest > max(_FAR_BEHIND * t.timing.call_seconds, _LONG_SAMPLE_SECONDS) for t in tuned
        )
        with self._session.exclusive():
            rounds = replace(rounds, least=_FEW_ROUNDS) if is_plain else rounds
            verdict = decide(
                self._session,
                tuned,
                stock,
                rounds,
                allowance,
                (),
                _FAR_BEHIND / 2 if is_plain else inf,
            )
        if verdict is None:
            reasons = "; ".join(f"{name}: {trial.reason}" for name, trial in self.trials.items())
            raise ProfilerError(f"no build of it works ({reasons}).")
        return verdict

    def _stock_finalists(self) -> list[Trial[str]]:
        """The default, and those that may be the best."""
        stock = [trial for trial in self.running() if trial.label != TUNED]
        limit = _OUT_OF_THE_RUNNING * min((t.timing.call_seconds for t in stock), default=0)
        return [t for t in stock if t.label == DEFAULT or t.timing.call_seconds <= limit]
