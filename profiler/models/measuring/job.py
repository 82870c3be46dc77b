"""What the stages are told of the model that they build, and of the time that they have."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...core.arrays import Array
from ...search.search import Observer, SearchOptions
from ..model import Model
from ..planning.known import Known
from ..planning.precision import Precision, Samples
from ..result import ModelOp, ModelResult
from ..rewriting.packaging import Packaging
from ..sources import Source


@dataclass(frozen=True)
class Listener:
    """Callbacks that are told how far a model's tuning has come."""

    step: Callable[[str], None] = lambda text: None
    survey: Callable[[Sequence[ModelOp]], None] = lambda ops: None
    search: Observer = lambda progress: None


@dataclass(frozen=True)
class Stopwatch:
    """The one clock of a model's job. It starts when it is made, before the model is imported."""

    started: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started


@dataclass(frozen=True)
class Job:
    model: Model
    folder: Path
    """The folder has to last as long as the result's files are needed."""
    options: SearchOptions | None
    """Without options, the model is checked and raced, and nothing is searched."""
    stopwatch: Stopwatch
    packaging: Packaging = field(default_factory=Packaging)
    source: Source | None = None
    """Without a source, IREE's default build says what is right."""
    samples: Mapping[str, Array] = field(default_factory=dict)
    typical: Sequence[Mapping[str, int]] = ()
    listener: Listener = field(default_factory=Listener)
    known: Known = field(default_factory=Known)
    races_baseline: bool = False
    races_stock: bool = False
    """All of IREE's stock modes are then built and raced, whatever that costs."""
    earlier: ModelResult | None = None
    """If an earlier job delivered this model, the result is of that build, whichever wins now."""
    precision: Precision = field(default_factory=Precision)
    real_samples: Samples = field(default_factory=dict)
    """These calibrate a narrowed build, and measure its error."""

    @property
    def narrows(self) -> bool:
        return self.precision.narrows if self.precision.mode else bool(self.known.precision)

    @property
    def runs_anything(self) -> bool:
        return self.options is None or self.options.budget > 0

    @property
    def search(self) -> SearchOptions | None:
        return self.options if self.runs_anything else None

    @property
    def budget(self) -> float:
        return self.options.budget if self.options else 0.0

    @property
    def seconds_left(self) -> float:
        return self.budget - self.stopwatch.seconds
