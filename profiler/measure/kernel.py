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
    error_bound: float = 0.0
    parameters: tuple[tuple[str, Path], ...] = ()
    """Those of its program."""


class HostRival(Protocol):
    """Python code to time beside kernels."""

    def prepare(self, workload: Any) -> Callable[[], object]: ...


@dataclass(frozen=True)
class Numpy:
    def prepare(self, workload: Any) -> Callable[[], object]:
        rival: Callable[[], object] = workload.operation.numpy_rival()
        return rival


@dataclass(frozen=True)
class DriftProbe:
    """Fixed work that shows the machine's speed of the moment. IREE has no part in it."""

    def prepare(self, workload: Any) -> Callable[[], object]:
        import numpy as np

        lhs, rhs, out = (np.full((384, 384), 0.7, np.float32) for _ in range(3))
        return lambda: np.matmul(lhs, rhs, out=out)


Rival = Kernel | HostRival
