"""The one form in which work reaches the compiler."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

HOLD_DRAWS = "hold_draws"
"""A module that draws random numbers has this function, after which it draws the same ones."""
PREPARE, PREPARED = "_prepare", "_prepared"
"""These suffixes name the function that packs constant weights and the one that takes them."""


class Status(StrEnum):
    """A status says what became of a program."""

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
    """A program is MLIR together with the flags that build it."""

    mlir: str
    function: str
    flags: tuple[str, ...]
    evidence: tuple[str, ...] = ()
    """The compiler's configured IR must hold these strings, or else the config was dropped."""
    repeats: int = 1
    """The timed build runs each dispatch this many times, to spread a GPU's launch overhead."""
    preparation: str = ""
    """Programs that pack constant weights alike share this key. It is empty if none are packed."""
    file: Path | None = None
    """A whole model is too large for memory, so it is in this file and `mlir` is its digest."""
    error_bound: float = 0.0
    """The recipe may add this much to the error that verification allows."""
    parameters: tuple[tuple[str, Path], ...] = ()
    """Each pair is a scope and the file that the weights of that scope are read from."""


def with_flags(flags: Sequence[str], others: Sequence[str]) -> tuple[str, ...]:
    """Merge two lists of flags. The compiler refuses a repeated flag, so the last one wins."""
    return tuple({flag.partition("=")[0]: flag for flag in (*flags, *others)}.values())
