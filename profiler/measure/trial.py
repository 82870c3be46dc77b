"""A program on its way through compiling, verifying and timing."""

from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from ..core.program import Program, Status
from ..recipes.config import Dispatch
from ..toolchain.cache import Build
from .kernel import Kernel, Rival
from .measurement import Measurement, WorkloadResult
from .statistics import Speedup
from .timing import Timing

Label = TypeVar("Label")


@dataclass(eq=False)
class Trial(Generic[Label]):
    label: Label
    rival: Rival
    """This is what gets verified. On a GPU another build of it, with repeats, is timed."""
    timing: Timing
    program: Program = field(default=Program("", "", ()))
    build: Build = field(default=Build(""))
    finding: Status = Status.UNVERIFIED
    explanation: str = ""

    @classmethod
    def of(cls, label: Label, rival: Rival) -> "Trial[Label]":
        """Make a trial of a rival that needs no compiling."""
        return cls(label, rival, Timing(rival))

    @property
    def status(self) -> Status:
        return Status.RUN_FAILED if self.timing.error else self.finding

    @property
    def reason(self) -> str:
        return self.timing.error or self.explanation

    @property
    def is_running(self) -> bool:
        return self.status in (Status.VERIFIED, Status.UNVERIFIED)

    @property
    def kernel(self) -> Kernel:
        assert isinstance(self.rival, Kernel)
        return self.rival

    def reset(self) -> "Trial[Label]":
        """Return a trial of the same kernel with no samples."""
        return replace(self, timing=self.timing.reset())

    def speedup_over(self, other: "Trial[Any] | None") -> Speedup | None:
        is_comparable = other and self.is_running and other.is_running
        return self.timing.speedup_over(other.timing) if other and is_comparable else None

    def completing(self, result: WorkloadResult) -> WorkloadResult:
        samples, drift = (tuple(self.timing.samples), tuple(self.timing.drift))
        if not self.is_running:
            return replace(result, status=self.status, reason=self.reason)
        return replace(result, status=self.status, samples=samples, drift=drift)


def measurement_of(trial: Trial[Dispatch], default: Trial[Dispatch] | None = None) -> Measurement:
    """Summarise a trial. `default` is IREE's default, timed in the same rounds."""
    if not trial.is_running:
        return Measurement(
            trial.label, trial.status, trial.reason, is_transient=trial.timing.is_transient
        )
    timing, gain = trial.timing, trial.speedup_over(default)
    return Measurement(
        trial.label,
        trial.status,
        samples=tuple(timing.samples),
        launches=timing.launches,
        speedup=gain.ratio if gain else None,
        drift=tuple(timing.drift),
        compile_seconds=trial.build.seconds,
    )
