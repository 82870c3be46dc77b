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
        """Return the interquartile range divided by the median."""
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
    """Each round gives one sample, in seconds per launch."""
    launches: int = 0
    """Each sample is the mean of this many launches."""
    speedup: float | None = None
    """The speed-up is over IREE's default, timed in the same rounds."""
    drift: tuple[float, ...] = ()
    """For each sample, this has the drift probe's time in the same round."""
    compile_seconds: float | None = None

    is_transient: bool = False
    """If the machine may be to blame for a failure, the failure is not stored."""

    def named(self, name: str = "") -> "WorkloadResult":
        operation, config = self.dispatch.operation, self.dispatch.config
        notes = {"operation": operation.name, "config": config.to_dict(), "speedup": self.speedup}
        return WorkloadResult(
            operation.kind,
            name or self.dispatch.name,
            self.status,
            self.reason,
            self.samples,
            self.compile_seconds,
            operation.flops,
            notes,
            self.drift,
        )


@dataclass(frozen=True)
class WorkloadResult(_Sampled):
    """This is a named measurement of any kind of work."""

    kind: str
    """The kind is `model`, `kernelbench`, `bench`, or the kind of an operation."""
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
    """Return the best rate ever measured for each ceiling, since load can only lower one."""
    rates = sorted(
        ((w.flops or 0) / min(w.samples) / 1e9, w.name) for w in workloads if w.kind == "ceiling"
    )
    return {name: rate for rate, name in rates}
