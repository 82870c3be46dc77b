"""One rival's samples in a race."""

from dataclasses import dataclass, field
from statistics import median

from ..core.child import ChildError
from .kernel import Rival
from .statistics import Speedup, speedup

SAMPLE_SECONDS = 0.01
# Past this, what the previous rival left in the caches no longer shows in a launch.
WARM_UP_BELOW_SECONDS = 0.05


@dataclass(eq=False)
class Timing:
    rival: Rival
    launches: int = 0
    """Each sample has this many launches. If it is 0, calibration chooses it."""
    call_seconds: float = 0.0
    """Calibration sets this to the rough time of one call."""
    samples: list[float] = field(default_factory=list)
    drift: list[float] = field(default_factory=list)
    """For each sample, this has the drift probe's time in the same round, if the race had one."""
    wall_seconds: float = 0.0
    """This is the last sample's wall time. With several sizes it is far more than their mean."""
    error: str = ""
    is_transient: bool = False
    """The machine may be to blame for the error, rather than the kernel."""

    def fail(self, error: ChildError) -> None:
        self.error, self.is_transient = str(error), error.is_transient

    @property
    def seconds(self) -> float:
        return median(self.samples)

    @property
    def repeats(self) -> int:
        """Count the launches that one call makes."""
        return getattr(self.rival, "repeats", 1)

    @property
    def launch_seconds(self) -> float:
        """Return the rough time of one launch, from calibration."""
        return self.call_seconds / self.repeats

    @property
    def warms_up(self) -> bool:
        return self.call_seconds < WARM_UP_BELOW_SECONDS

    @property
    def sample_cost(self) -> float:
        calls = self.launches + 1 if self.warms_up else self.launches
        return max(self.call_seconds * calls, self.wall_seconds)

    def reset(self) -> "Timing":
        return Timing(self.rival, self.launches, self.call_seconds)

    def speedup_over(self, other: "Timing | None") -> Speedup | None:
        """Compare the two over the rounds that both ran in, which are the first ones."""
        if other is None or self.error or other.error or not self.samples or not other.samples:
            return None
        rounds = min(len(self.samples), len(other.samples))
        return speedup(self.samples[:rounds], other.samples[:rounds])
