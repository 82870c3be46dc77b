"""What annotating and tuning a model give back."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, astuple, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import geometric_mean
from typing import TYPE_CHECKING, Any

from ..core.target import Target
from ..measure.statistics import Speedup
from ..recipes.config import Config

if TYPE_CHECKING:
    from ..runtime.model import LoadedModel

NOTHING_RUN = "nothing was run, so the build is neither verified nor timed"


@dataclass(frozen=True)
class ModelOp:
    """This describes a group of alike ops in a model, and what was done to them."""

    name: str
    """`name` is the operation's name, or a description of an op that no matcher reads."""
    count: int
    config: Config | None
    applied: bool
    """`applied` is true if the config reached code generation."""
    reason: str = ""
    """`reason` says why the config was not applied."""
    share: float | None = None
    """`share` is the group's share of the model's time."""
    default_ms: float | None = None
    """`default_ms` is the time of one such op on its own, with IREE's default."""
    runtime_ms: float | None = None
    """`runtime_ms` is the time of one such op on its own, with its config."""
    origin: str = ""
    """`origin` says where a config is from that was not measured on this operation and target."""

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "config": self.config and self.config.to_dict()}


@dataclass(frozen=True)
class Annotation:
    """A model with configs applied."""

    compile_flags: tuple[str, ...]
    ops: tuple[ModelOp, ...]
    notes: tuple[str, ...] = ()
    """The notes say what could not be carried over from a legacy file."""
    mlir: str = field(default="", repr=False)
    """The MLIR is empty if it was written to a file."""


@dataclass(frozen=True)
class DispatchProfile:
    """This totals all the runs of one dispatch in one call of the model."""

    name: str
    count: int
    total_ms: float
    share: float
    operation: str | None = None
    config: Config | None = None
    nodes: tuple[str, ...] = ()
    gflops: float | None = None
    gigabytes_a_second: float | None = None
    """Each operand and result is counted once."""
    ceiling_share: float | None = None
    """`ceiling_share` is of the f32 peak or of the memory bandwidth, whichever is nearer."""
    workgroups: int | None = None
    parallel_efficiency: float | None = None
    """On N threads, `parallel_efficiency` is its time on one thread over N times its time."""

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "config": self.config and self.config.to_dict()}


@dataclass(frozen=True)
class ModelProfile:
    """The longest dispatch comes first, and a last row has the time between dispatches."""

    runtime_ms: float
    dispatches: tuple[DispatchProfile, ...]
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The dynamic dimensions had these sizes."""
    notes: tuple[str, ...] = ()
    modelled_speedups: Mapping[int, float] = field(default_factory=dict)
    """Each number of threads has the most that its workgroups could gain over one thread."""

    @property
    def named_share(self) -> float:
        """Return the share of the time that is spent in known operations."""
        return sum(each.share for each in self.dispatches if each.operation)

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "dispatches": [each.to_dict() for each in self.dispatches]}


@dataclass(frozen=True)
class ModelTiming:
    """The delivered build and the baseline were timed at these sizes, in the same rounds."""

    sizes: str
    """`sizes` is like `batch=2, length=32`, and is empty for a model with static shapes."""
    runtime_ms: float
    baseline_ms: float | None
    speedup: Speedup | None


@dataclass(frozen=True)
class ModelChecks:
    """This is what the delivered build was checked on."""

    reference: str
    samples: tuple[str, ...]
    """The whole model was checked on each of these."""
    error: float
    """`error` is the largest difference from the reference, over its output's largest magnitude."""
    tolerance: float
    """A float could differ by this share of its own magnitude plus its output's typical one."""
    replacements: int
    """So many replaced ops were each checked against the ops that they replace."""
    unchecked: Mapping[str, str]
    """Each replaced op that only the whole model's check covers has the reason here."""
    cuts: tuple[str, ...] = ()
    """In an unstable model, the reference checked these values, and went on from the build's."""


@dataclass(frozen=True)
class PrecisionPart:
    """A part is the products that read one activation."""

    name: str
    precision: str
    """One of f32, bf16, int8, bf16_weights, int8_weights and int4_weights."""
    nodes: tuple[str, ...] = ()
    saved_ms: float | None = None
    """`saved_ms` is its time in the exact build's profile, less that in this build's."""
    error: float | None = None
    """`error` is the outputs' relative L2 error with only this part narrowed, as it is or, if it
    stayed in f32, as it would have been."""


@dataclass(frozen=True)
class PrecisionTrial:
    """The search ran a mixture with so many narrowed parts."""

    parts: int
    error: float
    speedup: float
    """`speedup` is over the exact build, and is added up from the parts' measured times."""


@dataclass(frozen=True)
class ModelPrecision:
    """Which parts of a model run in which precision, and what that cost and bought."""

    mode: str
    parts: tuple[PrecisionPart, ...] = field(repr=False)
    max_error: float | None = None
    error: float | None = None
    """`error` is a mean over the samples that judge, and is None if there are none."""
    is_metric: bool = False
    """If so, the error is by the user's metric, and otherwise the worst output's relative L2."""
    choosing_samples: int = 0
    judging_samples: int = 0
    speedup_vs_exact: Speedup | None = None
    trials: tuple[PrecisionTrial, ...] = field(default=(), repr=False)

    @property
    def narrowed(self) -> list[PrecisionPart]:
        return [part for part in self.parts if part.precision != "f32"]


class Deferred:
    """This stands for the fields of a result that are measured only if they are read."""

    def __init__(self, measure: Callable[[], "ModelResult"]) -> None:
        self._measure = measure

    @cached_property
    def result(self) -> "ModelResult":
        return self._measure()


@dataclass(frozen=True)
class ModelResult:
    """Times and speed-ups are from races of whole builds."""

    target: Target
    winner: str
    """The winner is `tuned`, or the stock mode that it did not beat."""
    runtime_ms: float
    """With dynamic shapes this is a geometric mean. With a budget of 0 it is NaN."""
    best_stock: str = field(repr=False)
    """`best_stock` is empty if none of IREE's own modes works."""
    speedup_vs_default: Speedup | None = field(repr=False)
    """`speedup_vs_default` is None if IREE's default does not work."""
    speedup_vs_stock: Speedup | None = field(repr=False)
    ops: tuple[ModelOp, ...] = field(repr=False)
    problems: Mapping[str, str]
    """Each build that did not compile, crashed or was wrong has its reason here."""
    compile_flags: tuple[str, ...] = field(repr=False)
    seconds: float
    budget: float
    builds_ms: Mapping[str, float] = field(default_factory=dict, repr=False)
    is_conclusive: bool = True
    """An inconclusive race left open whether the tuned build or a stock mode is faster."""
    tuned_vs_stock: Speedup | None = field(default=None, repr=False)
    """`tuned_vs_stock` compares the tuned build with the best stock mode, whichever won."""

    reference: str = ""
    """`reference` names what the outputs were checked against, and is empty if nothing was run."""
    profile: ModelProfile | None = field(default=None, repr=False)
    """`profile` is the profile of the build that won."""
    sizes_ms: Mapping[str, Mapping[str, float]] = field(default_factory=dict, repr=False)
    """With dynamic shapes, each build has its time at each size that was timed."""
    notes: tuple[str, ...] = ()
    output_dir: Path | None = None
    baseline: str = ""
    """The winner was raced against this: the source's runtime, or else IREE's default."""
    timings: tuple[ModelTiming, ...] = ()
    checks: ModelChecks | None = field(default=None, repr=False)
    precision: ModelPrecision | None = None
    """`precision` is None unless a narrower one was asked for."""
    hint: str = field(default="", repr=False)
    """`hint` says which precision to try, if this CPU would gain from one."""

    def __getattribute__(self, name: str) -> Any:
        value = object.__getattribute__(self, name)
        return getattr(value.result, name) if isinstance(value, Deferred) else value

    def deferring_stock(self, measure: Callable[[], "ModelResult"]) -> "ModelResult":
        """Return a copy that calls `measure` when a figure of IREE's stock modes is first read."""
        names = ["best_stock", "speedup_vs_default", "speedup_vs_stock", "tuned_vs_stock"]
        names += ["builds_ms", "sizes_ms"] if self.sizes_ms else ["builds_ms"]
        deferred: dict[str, Any] = dict.fromkeys(names, Deferred(measure))
        return replace(self, **deferred)

    @property
    def speedup_vs_baseline(self) -> Speedup | None:
        """Return the geometric mean over the timed sizes."""
        gains = [astuple(each.speedup) for each in self.timings if each.speedup]
        return Speedup(*map(geometric_mean, zip(*gains, strict=True))) if gains else None

    def load(self) -> "LoadedModel":
        """Load the model that was written, as `profiler.load` does."""
        from ..runtime.model import LoadedModel

        assert self.output_dir
        return LoadedModel(self.output_dir)

    @property
    def beats_stock(self) -> bool:
        return self.winner != self.best_stock
