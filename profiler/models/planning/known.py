"""The measured configs that a model is planned from, before any search."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from typing import Self

from ...core.target import Target
from ...operations.base import Operation
from ...results.store import Store
from ...results.tuned_json import Entry, TunedEntry, parse_entry
from ...results.winners import best_entry, exportable
from .configs import Configs
from .plan import Plan
from .planner import Planner
from .precision import PrecisionPlan

# Stock configs are penalised, since an op left to IREE forces transposes around our kernels.
_STOCK_PENALTY = 1.5


@dataclass(frozen=True)
class Known:
    entries: Sequence[TunedEntry] = ()
    measured_on: Target | None = None
    """`measured_on` is set for entries from a file of the user's, which may be for any target."""
    allows_winograd: bool = True
    precision: PrecisionPlan | None = None
    read_otherwise: frozenset[str] = frozenset()
    stock_mode: str = "default"

    def updated(self, newer: Iterable[TunedEntry]) -> Self:
        by_name = {entry.operation: entry for entry in (*self.entries, *newer)}
        return replace(self, entries=list(by_name.values()))

    def planner(self, target: Target, memory_bytes: float = inf) -> Planner:
        """Plan from the entries, and from the cost model where an operation has none."""
        # An entry that won no search holds an earlier guess, which only the user can insist on.
        entries = [each for each in self.entries if self.measured_on or not each.is_share_of_model]
        configs = Configs(
            target,
            list(map(_with_stock_penalty, entries)),
            guesses=True,
            measured_on=self.measured_on,
            memory_bytes=memory_bytes,
            only_exact=not self.allows_winograd,
            read_otherwise=self.read_otherwise,
        )
        return Planner.of(configs, self.stock_mode)

    def worth_keeping(self, plan: Plan, target: Target) -> list[TunedEntry]:
        """Select the entries of the plan's shapes. A file of the user's is kept whole."""
        if self.measured_on:
            return list(self.entries) if self.measured_on == target else []
        operations = (part.operation.canonical() for part in plan.parts if part.operation)
        shapes = {each.as_in_models() for each in operations}
        return [e for e in self.entries if Operation.parse(e.operation).as_in_models() in shapes]


def stored_winners(store_path: Path, setting: str) -> list[TunedEntry]:
    if not store_path.is_file():
        return []
    with Store(store_path) as store:
        groups = (exportable(store.records(setting, each)) for each in store.operations(setting))
        return [entry for records in groups if (entry := best_entry(store, records))]


def _with_stock_penalty(stated: TunedEntry) -> Entry:
    entry = parse_entry(stated)
    options = (
        replace(o, runtime_ms=o.runtime_ms * _STOCK_PENALTY) if o.config.is_stock else o
        for o in entry.options
    )
    return replace(entry, options=tuple(options))
