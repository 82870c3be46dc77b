"""What happened to a dispatch on a target."""

from dataclasses import dataclass, field
from enum import StrEnum
from statistics import median, quantiles
from typing import Any

from .config import Dispatch


class Status(StrEnum):
    VERIFIED = "verified"
    UNVERIFIED = "unverified"
    """It ran, and its result was not checked."""
    WRONG = "wrong"
    COMPILE_FAILED = "compile_failed"
    NOT_APPLIED = "not_applied"
    """It compiled, but IREE dropped its config."""
    RUN_FAILED = "run_failed"
    DUPLICATE = "duplicate"
    """A search skipped it, because another config gave the same machine code."""
    PRUNED = "pruned"
    """A search skipped it, because its machine code showed that it would be slow."""

    @property
    def failed(self) -> bool:
        return self not in (Status.VERIFIED, Status.UNVERIFIED, Status.DUPLICATE, Status.PRUNED)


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


@dataclass(frozen=True)
class WorkloadResult(_Sampled):
    """The measurement of something that is no single operation."""

    kind: str
    """`model`, `kernelbench` or `bench`."""
    name: str
    status: Status
    reason: str = ""
    samples: tuple[float, ...] = ()
    compile_seconds: float | None = None
    flops: float | None = None
    notes: dict[str, Any] = field(default_factory=dict)
