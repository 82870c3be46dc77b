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
from ..toolchain.compiler import Compiler


@dataclass(eq=False)
class Entrant:
    dispatch: Dispatch
    program: Program
    kernel: Kernel
    lane: Lane
    fingerprint: str = ""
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
        return Measurement(self.dispatch, self.status, "", samples, self.lane.launches, ratio)


def enter(
    compiler: Compiler, programs: Mapping[Dispatch, Program], *, alone: bool = False
) -> list[Entrant]:
    """Compile what is missing. A failure comes back as an entrant that is not running."""
    builds = compiler.build(list(programs.values()), alone=alone)
    entrants = []
    for (dispatch, program), build in zip(programs.items(), builds, strict=True):
        kernel = Kernel(compiler.cache.path(build), build.function)
        verdict = build.failure or Status.UNVERIFIED
        entrants.append(
            Entrant(
                dispatch, program, kernel, Lane(kernel), build.fingerprint, verdict, build.reason
            )
        )
    return entrants
