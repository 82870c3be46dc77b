"""A dispatch on its way through compiling, verifying and timing."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..core.config import Dispatch
from ..core.measurement import Measurement, Status
from ..core.program import Program
from ..measure.kernel import Kernel
from ..measure.runner import KernelError, Runner
from ..measure.statistics import speedup
from ..measure.timer import Lane
from ..toolchain.cache import Build
from ..toolchain.compiler import Compiler, for_timing


@dataclass(eq=False)
class Entrant:
    dispatch: Dispatch
    program: Program
    kernel: Kernel
    lane: Lane
    build: Build
    verdict: Status = Status.UNVERIFIED
    reason: str = ""

    @property
    def status(self) -> Status:
        return Status.RUN_FAILED if self.lane.error else self.verdict

    @property
    def is_running(self) -> bool:
        return self.status in (Status.VERIFIED, Status.UNVERIFIED)

    def verify(self, runner: Runner) -> None:
        if self.status != Status.UNVERIFIED:
            return
        try:
            self.reason = runner.verify(self.kernel)
            self.verdict = Status.WRONG if self.reason else Status.VERIFIED
        except KernelError as error:
            self.lane.error = str(error)

    def afresh(self) -> "Entrant":
        """The same kernel, with no samples."""
        return replace(self, lane=self.lane.afresh())

    def measurement(self, default: "Entrant | None" = None) -> Measurement:
        """`default` is IREE's default, timed in the same rounds."""
        if not self.is_running:
            return Measurement(self.dispatch, self.status, self.lane.error or self.reason)
        samples, ratio = tuple(self.lane.samples), None
        if samples and default and default.is_running:
            ratio = speedup(samples, default.lane.samples).ratio
        timing = (samples, self.lane.launches, ratio, tuple(self.lane.yardstick))
        return Measurement(self.dispatch, self.status, "", *timing, self.build.seconds)


def enter(
    compiler: Compiler,
    programs: Mapping[Dispatch, Program],
    *,
    alone: bool = False,
    cold: bool = False,
) -> list[Entrant]:
    """Compile what is missing. A failure comes back as an entrant that is not running."""
    # Repeated dispatches would read the same operands, so cold timing does without them.
    timed = {program: program if cold else for_timing(program) for program in programs.values()}
    builds = dict(compiler.stream([*timed, *timed.values()], alone=alone))
    entrants = []
    for dispatch, program in programs.items():
        plain, repeated = builds[program], builds[timed[program]]
        kernel = Kernel(compiler.cache.path(plain), plain.function, 1, program.preparation)
        repeats = 1 if cold else program.repeats
        lane = Lane(replace(kernel, module=compiler.cache.path(repeated), repeats=repeats))
        verdict = plain.failure or repeated.failure or Status.UNVERIFIED
        reason = plain.reason or repeated.reason
        entrants.append(Entrant(dispatch, program, kernel, lane, plain, verdict, reason))
    return entrants
