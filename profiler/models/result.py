"""What annotating and tuning a model give back."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.target import Target
from ..measure.statistics import Speedup
from ..recipes.config import Config

if TYPE_CHECKING:
    from ..runtime.model import LoadedModel


@dataclass(frozen=True)
class ModelOp:
    """Ops of a model that are alike, and what was done to them."""

    name: str
    """The operation's, or a description of an op that is none of ours."""
    count: int
    config: Config | None
    applied: bool
    """Whether the config reached code generation."""
    reason: str = ""
    """Why it did not."""
    share: float | None = None
    """Of the model's time with the cost model's configs, where that was measured."""
    default_ms: float | None = None
    """Of one such op on its own."""
    runtime_ms: float | None = None
    """Likewise, with its config."""
    origin: str = ""
    """Where its config is from, if that was not measured on this operation and target."""

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "config": self.config and self.config.to_dict()}


@dataclass(frozen=True)
class Annotation:
    """A model with configs applied."""

    compile_flags: tuple[str, ...]
    ops: tuple[ModelOp, ...]
    notes: tuple[str, ...] = ()
    """What could not be carried over from a legacy file."""
    mlir: str = field(default="", repr=False)
    """Empty when it was written to a file."""


@dataclass(frozen=True)
class DispatchProfile:
    """All the runs of one dispatch in one call of the model."""

    name: str
    count: int
    total_ms: float
    share: float
    operation: str | None = None
    config: Config | None = None
    nodes: tuple[str, ...] = ()
    gflops: float | None = None
    gigabytes_a_second: float | None = None
    """Of its operands and results, each counted once."""
    ceiling_share: float | None = None
    """Of the machine's f32 peak or of its memory bandwidth, whichever it is nearer to."""

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "config": self.config and self.config.to_dict()}


@dataclass(frozen=True)
class ModelProfile:
    """The dispatches, the longest first, and then a row for the rest. They add up to the whole."""

    runtime_ms: float
    dispatches: tuple[DispatchProfile, ...]
    sizes: Mapping[str, int] = field(default_factory=dict)
    """Of the dimensions that are ranges."""
    notes: tuple[str, ...] = ()

    @property
    def named_share(self) -> float:
        """Of the time, in operations that are known by name."""
        return sum(each.share for each in self.dispatches if each.operation)

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "dispatches": [each.to_dict() for each in self.dispatches]}


@dataclass(frozen=True)
class ModelResult:
    """Times and speed-ups are from the race of the whole builds."""

    target: Target
    winner: str
    """`tuned`, or the stock mode that it did not beat."""
    runtime_ms: float
    """Over ranges, a geometric mean. NaN with a budget of 0."""
    best_stock: str
    """Empty where none of IREE's own modes works."""
    speedup_vs_default: Speedup | None
    """None where IREE's default does not work."""
    speedup_vs_stock: Speedup | None
    ops: tuple[ModelOp, ...] = field(repr=False)
    problems: Mapping[str, str]
    """The builds that did not compile, crashed or were wrong, each with its reason."""
    compile_flags: tuple[str, ...] = field(repr=False)
    seconds: float
    budget: float
    builds_ms: Mapping[str, float] = field(default_factory=dict)
    """The time of each build in the race."""
    is_conclusive: bool = True
    """If not, the race left open whether the tuned build or a stock mode is faster."""
    tuned_vs_stock: Speedup | None = None
    """The tuned build over the best stock mode, whichever won."""

    reference: str = ""
    """What its outputs were checked against; empty if they were not."""
    profile: ModelProfile | None = field(default=None, repr=False)
    """Of the build that won."""
    sizes_ms: Mapping[str, Mapping[str, float]] = field(default_factory=dict, repr=False)
    """For a model with ranges: each build's time at each size that was timed."""
    notes: tuple[str, ...] = ()
    output_dir: Path | None = None

    def load(self) -> "LoadedModel":
        """The model that was written, as `profiler.load` gives it."""
        from ..runtime.model import LoadedModel

        assert self.output_dir
        return LoadedModel(self.output_dir)

    @property
    def beats_stock(self) -> bool:
        return self.winner != self.best_stock
