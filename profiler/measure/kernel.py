"""The things that the worker can time."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol


@dataclass(frozen=True)
class Kernel:
    """A function in a compiled module."""

    module: Path
    function: str
    repeats: int = 1
    """How many times one call runs each of its dispatches."""
    preparation: str = ""
    """That of its program, if it packs constant weights ahead of time."""


class HostRival(Protocol):
    """Python code to time beside kernels."""

    def prepare(self, workload: Any) -> Callable[[], object]: ...


@dataclass(frozen=True)
class Numpy:
    def prepare(self, workload: Any) -> Callable[[], object]:
        rival: Callable[[], object] = workload.numpy_rival()
        return rival


Rival = Kernel | HostRival
