"""The one form in which work reaches the compiler."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

PREPARE, PREPARED = "_prepare", "_prepared"
"""Suffixes of the function that packs constant weights, and of the one that takes them packed."""


class Status(StrEnum):
    """What became of a program."""

    VERIFIED = "verified"
    UNVERIFIED = "unverified"
    """It ran, and its result was not checked."""
    WRONG = "wrong"
    COMPILE_FAILED = "compile_failed"
    NOT_APPLIED = "not_applied"
    """It compiled, but IREE dropped its config."""
    RUN_FAILED = "run_failed"
    DUPLICATE = "duplicate"
    """A search skipped it, because another config gave the same machine code."""
    PRUNED = "pruned"
    """A search skipped it, because its machine code showed that it would be slow."""

    @property
    def failed(self) -> bool:
        return self not in (Status.VERIFIED, Status.UNVERIFIED, Status.DUPLICATE, Status.PRUNED)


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
    error_bound: float = 0.0
    """What its recipe may add to the error that verification allows."""
    parameters: tuple[tuple[str, Path], ...] = ()
    """The files that it reads its weights from, each with its scope."""


def with_flags(flags: Sequence[str], others: Sequence[str]) -> tuple[str, ...]:
    """The compiler refuses a flag that is given twice, so the last one stands."""
    return tuple({flag.partition("=")[0]: flag for flag in (*flags, *others)}.values())
