"""The things that the worker can time."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol


@dataclass(frozen=True)
class Kernel:
    """A kernel is a function in a compiled module."""

    module: Path
    function: str
    repeats: int = 1
    """One call runs each of its dispatches this many times."""
    preparation: str = ""
    """Kernels that pack constant weights alike share this key. It is empty if none are packed."""
    error_bound: float = 0.0
    parameters: tuple[tuple[str, Path], ...] = ()
    """Each pair is a scope and the file that the weights of that scope are read from."""


class HostRival(Protocol):
    """A host rival is Python code that is timed beside kernels."""

    def prepare(self, workload: Any) -> Callable[[], object]: ...


@dataclass(frozen=True)
class Numpy:
    def prepare(self, workload: Any) -> Callable[[], object]:
        rival: Callable[[], object] = workload.operation.numpy_rival()
        return rival


@dataclass(frozen=True)
class DriftProbe:
    """This fixed work shows how fast the machine is at the moment. It does not use IREE."""

    def prepare(self, workload: Any) -> Callable[[], object]:
        import numpy as np

        lhs, rhs, out = (np.full((384, 384), 0.7, np.float32) for _ in range(3))
        return lambda: np.matmul(lhs, rhs, out=out)


Rival = Kernel | HostRival
