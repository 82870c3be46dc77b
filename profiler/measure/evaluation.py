"""The one way to evaluate: labelled programs are compiled, verified and raced on a workload."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..core.program import Program, Status
from ..core.target import Target
from ..toolchain.compiler import Compiler, for_timing
from .kernel import Kernel
from .runner import KernelError, Runner
from .timer import calibrate, race
from .timing import Timing
from .trial import Label, Trial
from .verify import Workload


@dataclass(frozen=True)
class Rounds:
    """A race runs `least` rounds at any cost, and up to `most` while they fit before `deadline`."""

    least: int
    most: int = 0
    deadline: float = 0.0


@dataclass(frozen=True)
class Evaluator:
    compiler: Compiler
    runner: Runner

    @property
    def target(self) -> Target:
        return self.compiler.target

    def clock(self) -> float:
        return self.runner.clock()

    def exclusive(self) -> AbstractContextManager[None]:
        """While this is held, no other run in the same folder compiles or times."""
        return self.compiler.lock(exclusive=True)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Start the worker and compute the expected results while the enclosed block compiles."""

        def prepare() -> None:
            with self.compiler.lock(exclusive=False):
                self.runner.prepare(cases=True)

        with ThreadPoolExecutor(1) as pool:
            prepared = pool.submit(prepare) if self.runner.is_local else None
            try:
                yield
            except BaseException:
                self.runner.interrupt()
                raise
            if prepared:
                prepared.result()

    def build(
        self, programs: Mapping[Label, Program], *, alone: bool = False
    ) -> list[Trial[Label]]:
        """Compile what is missing. A failure comes back as a trial that is not running."""
        # Repeated dispatches would read the same operands, so cold timing does without them.
        cold, cache = self.runner.cold, self.compiler.cache
        timed = {program: program if cold else for_timing(program) for program in programs.values()}
        builds = dict(self.compiler.stream([*timed, *timed.values()], alone=alone))
        trials = []
        for label, program in programs.items():
            plain, repeated = builds[program], builds[timed[program]]
            kernel = Kernel(
                cache.path(plain),
                plain.function,
                1,
                program.preparation,
                program.error_bound,
                program.parameters,
            )
            repeats = 1 if cold else program.repeats
            timing = Timing(replace(kernel, module=cache.path(repeated), repeats=repeats))
            finding = plain.failure or repeated.failure or Status.UNVERIFIED
            reason = plain.reason or repeated.reason
            timing.is_transient = plain.is_transient or repeated.is_transient
            trials.append(Trial(label, kernel, timing, program, plain, finding, reason))
        return trials

    def verify(self, trials: Iterable[Trial[Any]], timeout: float | None = None) -> None:
        """Verify the trials that are still unverified, on the runner's current workload."""
        for trial in trials:
            if trial.status != Status.UNVERIFIED:
                continue
            try:
                trial.explanation = self.runner.verify(trial.rival, timeout)
                trial.finding = Status.WRONG if trial.explanation else Status.VERIFIED
            except KernelError as error:
                trial.timing.fail(error)

    def calibrate(self, trial: Trial[Any], timeout: float | None = None) -> None:
        if trial.is_running and not trial.timing.call_seconds:
            self.runner.perform(partial(calibrate, timeout=timeout), [trial.timing])

    def race(
        self,
        trials: Iterable[Trial[Any]],
        rounds: Rounds,
        *,
        with_drift_probe: bool = False,
        on_round: Callable[[], None] | None = None,
    ) -> None:
        """Add samples to the trials that have not failed."""
        timer = partial(
            race,
            rounds=rounds.least,
            max_rounds=rounds.most,
            seconds=rounds.deadline - self.clock(),
            with_drift_probe=with_drift_probe,
        )
        self.runner.perform(timer, [each.timing for each in trials if each.is_running], on_round)

    def evaluate(
        self,
        trials: Sequence[Trial[Any]],
        workload: Workload,
        rounds: Rounds,
        *,
        verifies: bool = True,
        with_drift_probe: bool = False,
    ) -> None:
        self.runner.use(workload)
        with self.exclusive():
            self.verify(trials if verifies else ())
            self.race(trials, rounds, with_drift_probe=with_drift_probe)
