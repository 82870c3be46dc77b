"""Whole builds of one model, verified against each other and raced."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..core.errors import ProfilerError
from ..core.program import Program
from ..measure.arrays import Array
from ..measure.kernel import Kernel
from ..measure.runner import KernelError
from ..measure.statistics import MIN_ROUNDS, Speedup, speedup
from ..measure.timer import Lane
from ..toolchain.cache import Build
from ..toolchain.compiler import Compiler
from ..tuning.laboratory import Laboratory
from .samples import ArrayWorkload

TUNED = "tuned"
_MAX_ROUNDS = 30
_WEIGHT_BYTES_A_SECOND = 15e6
# A stock mode that is this much slower than another at first will not catch up.
_OUT_OF_THE_RUNNING = 1.5


@dataclass(eq=False)
class Contender:
    program: Program
    build: Build
    lane: Lane
    problem: str = ""

    @property
    def is_running(self) -> bool:
        return not self.problem and not self.lane.error

    @property
    def kernel(self) -> Kernel:
        assert isinstance(self.lane.rival, Kernel)
        return self.lane.rival


class Contest:
    def __init__(self, laboratory: Laboratory, compiler: Compiler, inputs: Sequence[Array]) -> None:
        self._laboratory, self._compiler = laboratory, compiler
        self._workload = ArrayWorkload(inputs)
        self.contenders: dict[str, Contender] = {}

    def enter(self, programs: Mapping[str, Program]) -> None:
        builds = self._compiler.build(list(programs.values()))
        for (name, program), build in zip(programs.items(), builds, strict=True):
            lane = Lane(Kernel(self._compiler.cache.path(build), "main"))
            self.contenders[name] = Contender(program, build, lane, build.reason)

    def take_reference(self, relative_error: float) -> None:
        """The first build that runs says what is right."""
        runner, inputs = self._laboratory.runner, self._workload.inputs()
        for contender in self._running().values():
            try:
                expected = runner.call(contender.kernel, inputs)
            except KernelError as error:
                contender.problem = str(error)
                continue
            self._workload = replace(self._workload, expected=expected, relative=relative_error)
            self._check()
            if not contender.is_running:
                raise ProfilerError(
                    "a second call does not repeat the first, so nothing could be checked: "
                    f"{contender.problem or contender.lane.error}."
                )
            return
        first = next(iter(self.contenders.values()))
        if first.build.failure:
            raise ProfilerError(f"IREE cannot compile it: {first.problem}")
        raise ProfilerError(
            f"it fails on the sample inputs: {first.problem}. Give it valid ones with --inputs."
        )

    @property
    def expected(self) -> Sequence[Array]:
        return self._workload.expected

    @property
    def untuned_seconds(self) -> float:
        return next(iter(self._running().values())).lane.call_seconds

    @property
    def seconds_to_finish(self) -> float:
        """About what it takes to build one more contender, check it and race."""
        running = self._running().values()
        build = max(contender.build.seconds for contender in running)
        a_round = sum(each.lane.sample_cost for each in self._finalists().values())
        # Its weights are written out as text, read back, packed, and copied twice more.
        weights = max(contender.kernel.module.stat().st_size for contender in running)
        return 4 + 1.5 * build + weights / _WEIGHT_BYTES_A_SECOND + (MIN_ROUNDS + 4) * 1.5 * a_round

    def finish(self, deadline: float) -> str:
        """The winner's name. The tuned build has to be shown faster than every stock mode."""
        self._check()
        lanes = [contender.lane for contender in self._finalists().values()]
        with self._laboratory.quiet():
            self._laboratory.race([], MIN_ROUNDS, _MAX_ROUNDS, deadline, beside=lanes)
        stock = self.best_stock
        if stock is None:
            raise ProfilerError("every stock build of it failed while it was timed.")
        gain = self.speedup(TUNED, stock)
        return TUNED if gain and gain.is_faster else stock

    @property
    def best_stock(self) -> str | None:
        """The tuned build's closest rival if it beats that, else the best against the default."""
        raced = [name for name in self._running() if name != TUNED and self.speedup(name, name)]

        def best_beside(other: str) -> str:
            return max(raced, key=lambda name: getattr(self.speedup(name, other), "ratio", 0))

        if not raced:
            return None
        gain = self.speedup(TUNED, best_beside(TUNED))
        return best_beside(TUNED if gain and gain.is_faster else raced[0])

    def speedup(self, name: str, over: str) -> Speedup | None:
        running = self._running()
        if not all(each in running and running[each].lane.samples for each in (name, over)):
            return None
        return speedup(running[name].lane.samples, running[over].lane.samples)

    def _running(self) -> dict[str, Contender]:
        return {name: each for name, each in self.contenders.items() if each.is_running}

    def _finalists(self) -> dict[str, Contender]:
        running = self._running()
        stock = [each.lane.call_seconds for name, each in running.items() if name != TUNED]
        limit = _OUT_OF_THE_RUNNING * min(stock, default=0)
        return {
            name: each
            for name, each in running.items()
            if name in (TUNED, "default") or each.lane.call_seconds <= limit
        }

    def _check(self) -> None:
        """Verify and calibrate those that are new."""
        runner = self._laboratory.runner
        runner.use(self._workload)
        with self._laboratory.quiet():
            for contender in self._running().values():
                if contender.lane.call_seconds:
                    continue
                try:
                    contender.problem = runner.verify(contender.kernel)
                except KernelError as error:
                    contender.problem = str(error)
                if contender.is_running:
                    self._laboratory.calibrate(contender.lane)
