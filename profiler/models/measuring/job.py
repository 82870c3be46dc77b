"""What the stages are told of the model that they build, and of the time that they have."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...core.arrays import Array
from ...search.search import Observer, SearchOptions
from ..model import Model
from ..result import ModelOp
from ..rewriting.builds import Packaging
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
    options: SearchOptions
    stopwatch: Stopwatch
    packaging: Packaging = field(default_factory=Packaging)
    source: Source | None = None
    """Without a source, IREE's default build says what is right."""
    samples: Mapping[str, Array] = field(default_factory=dict)
    typical: Sequence[Mapping[str, int]] = ()
    listener: Listener = field(default_factory=Listener)

    @property
    def seconds_left(self) -> float:
        return self.options.budget - self.stopwatch.seconds
