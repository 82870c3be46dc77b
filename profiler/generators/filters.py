"""Selecting dispatches by kind and name."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..core.errors import ProfilerError, quoted
from ..operations.base import KINDS, Operation, parse_kind
from ..recipes.config import Dispatch

Names = str | Iterable[str] | None


def _items(names: Names) -> list[str]:
    texts = [names] if isinstance(names, str) else names or []
    return [item.strip().lower() for text in texts for item in text.split(",") if item.strip()]


def _expanded(pattern: str) -> str:
    """A short operation name stands for the full one."""
    try:
        return Operation.parse(pattern).name
    except ProfilerError:
        return pattern


def matches(pattern: str, name: str) -> bool:
    """Tell whether the pattern's `*`-separated pieces occur in `name`, in order."""
    position = 0
    for piece in pattern.split("*"):
        position = name.find(piece, position)
        if position < 0:
            return False
        position += len(piece)
    return True


@dataclass(frozen=True)
class Filter:
    """A part of the filter that is empty selects everything."""

    kinds: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()

    @classmethod
    def parse(cls, kinds: Names = None, patterns: Names = None, ignored: Names = None) -> "Filter":
        named = [parse_kind(kind) for kind in _items(kinds) if kind != "all"]
        wanted, unwanted = (
            () if "all" in items else tuple(dict.fromkeys([*items, *map(_expanded, items)]))
            for items in (_items(patterns), _items(ignored))
        )
        return cls(tuple(KINDS) if "all" in _items(kinds) else tuple(named), wanted, unwanted)

    def accepts_kind(self, operation: Operation) -> bool:
        return not self.kinds or operation.kind in self.kinds

    def accepts(self, dispatch: Dispatch) -> bool:
        return self.accepts_named(dispatch.operation, dispatch.name)

    def accepts_named(self, operation: Operation, name: str) -> bool:
        return (
            self.accepts_kind(operation)
            and (not self.patterns or any(matches(pattern, name) for pattern in self.patterns))
            and not any(matches(pattern, name) for pattern in self.ignored)
        )

    def nothing_matches(self, names: Sequence[str]) -> ProfilerError:
        parts = {"kind": self.kinds, "dispatches": self.patterns, "ignoring": self.ignored}
        asked = "; ".join(f"{label} {quoted(','.join(v))}" for label, v in parts.items() if v)
        probe = (self.patterns or self.kinds or ("",))[0].replace("*", "")[:200]
        near = difflib.get_close_matches(probe, list(dict.fromkeys(names))[:5000], n=5, cutoff=0)
        listing = "".join(f"\n  {name}" for name in near)
        return ProfilerError(f"no dispatch matches the filter ({asked}). The nearest are:{listing}")
