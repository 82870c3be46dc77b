"""The one form in which work reaches the compiler."""

from dataclasses import dataclass
from pathlib import Path

PREPARE, PREPARED = "_prepare", "_prepared"
"""Suffixes of the function that packs constant weights, and of the one that takes them packed."""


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
    preparation: str = ""
    """Equal for programs that pack constant weights alike; empty for one that does not."""
    file: Path | None = None
    """Where a whole model is, too large to hold. Then `mlir` is a digest of it."""
