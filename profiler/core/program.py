"""The one form in which work reaches the compiler."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Program:
    """MLIR with the flags that build it."""

    mlir: str
    function: str
    flags: tuple[str, ...]
    evidence: tuple[str, ...] = ()
    """Text that the compiler's configured IR must hold, or the config was dropped."""
    repeats: int = 1
    """How often the build that is timed runs each dispatch, to spread a GPU's cost of a call."""
