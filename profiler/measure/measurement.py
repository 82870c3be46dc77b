"""What happened to a dispatch on a target."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median, quantiles
from typing import Any

from ..core.program import Status
from ..recipes.config import Dispatch


class _Sampled:
    samples: tuple[float, ...]

    @property
    def seconds(self) -> float | None:
        return median(self.samples) if self.samples else None

    @property
    def spread(self) -> float | None:
        """The interquartile range over the median."""
        if len(self.samples) < 2:
            return None
        low, middle, high = quantiles(self.samples, method="inclusive")
        return (high - low) / middle


@dataclass(frozen=True)
class Measurement(_Sampled):
    dispatch: Dispatch
    status: Status
    reason: str = ""
    samples: tuple[float, ...] = ()
    """Seconds a launch, one for each round."""
    launches: int = 0
    """Launches averaged in each sample."""
    speedup: float | None = None
    """Over IREE's default, from times taken in the same rounds."""
    drift: tuple[float, ...] = ()
    """What the drift probe took in the round of each sample."""
    compile_seconds: float | None = None

    is_transient: bool = False
    """Whether the machine may be to blame for a failure, which is then not stored."""

    def named(self, name: str = "") -> "WorkloadResult":
        operation, config = self.dispatch.operation, self.dispatch.config
        notes = {"operation": operation.name, "config": config.to_dict(), "speedup": self.speedup}
        return WorkloadResult(
            *(operation.kind, name or self.dispatch.name, self.status, self.reason, self.samples),
            *(self.compile_seconds, operation.flops, notes, self.drift),
        )


@dataclass(frozen=True)
class WorkloadResult(_Sampled):
    """A measurement under a name, of any kind of work."""

    kind: str
    """`model`, `kernelbench`, `bench`, or an operation's kind."""
    name: str
    status: Status
    reason: str = ""
    samples: tuple[float, ...] = ()
    compile_seconds: float | None = None
    flops: float | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    drift: tuple[float, ...] = ()

    @property
    def gflops(self) -> float | None:
        return self.flops / self.seconds / 1e9 if self.flops and self.seconds else None

    def to_dict(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in ("name", "kind", "status", "reason")},
            "runtime_ms": self.seconds and self.seconds * 1e3,
            "samples_ms": [sample * 1e3 for sample in self.samples],
            **{name: getattr(self, name) for name in ("gflops", "compile_seconds")},
            **self.notes,
        }


def best_ceilings(workloads: Sequence[WorkloadResult]) -> dict[str, float]:
    """The best that was ever seen of each, since a busy machine only lowers them."""
    rates = sorted(
        ((w.flops or 0) / min(w.samples) / 1e9, w.name) for w in workloads if w.kind == "ceiling"
    )
    return {name: rate for rate, name in rates}
