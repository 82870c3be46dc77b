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
