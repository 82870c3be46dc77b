"""Choosing a config for each op, and the one set of flags that they all build with."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from ..backends.registry import backend_of
from ..core.errors import ProfilerError
from ..core.target import Target
from ..generators.configs import nearest_config, ranked_candidates
from ..operations.base import Operation
from ..recipes.base import check_config, recipe_of
from ..recipes.config import Config, Dispatch
from ..recipes.programs import flags_for, holds_under
from ..results.store import Store
from ..results.tuned_json import Entry, Timed, TunedEntry, parse_entry
from ..results.winners import best_entry, exportable
from .matching.match import Match
from .matching.sites import Fit, Site

Flags = tuple[str, ...]
# In doublings of its sizes: how far another shape's config may be from, and how far it is still
# likely to beat the cost model's.
_FURTHEST_LOAN, _BETTER_THAN_A_GUESS = 5.0, 3.0
_STOCK_HANDICAP = 1.5
NO_RECIPE = "no recipe computes it on this target"
GUESSED = "the cost model's, not measured"


@dataclass(frozen=True)
class Offer:
    options: Sequence[Timed]
    origin: str = ""
    """Where they are from, if they were not measured on this operation and target."""


@dataclass(frozen=True)
class Choice:
    """What is done to a site."""

    site: Site
    config: Config | None = None
    reason: str = ""
    """Why it is left alone."""
    origin: str = ""


@dataclass(frozen=True)
class Plan:
    flags: Flags
    choices: list[Choice]


class Configs:
    """Those that there are for a model's operations."""

    def __init__(
        self,
        target: Target,
        entries: Sequence[Entry],
        *,
        borrows: bool = False,
        guesses: bool = False,
        measured_on: Target | None = None,
    ) -> None:
        """One with no entry `borrows` that of the nearest shape, or `guesses` by the cost model."""
        self.target, self._borrows, self._guesses = target, borrows, guesses
        self._elsewhere = measured_on if measured_on != target else None
        self._by_shape: dict[Operation, list[Entry]] = defaultdict(list)
        for entry in entries:
            self._by_shape[entry.operation.as_in_models()].append(entry)
        self._offer = cache(self._offer_for)

    def offer(self, match: Match) -> Offer | None:
        return self._offer(match.operation.canonical(), match.feeds_step_function)

    def rating(self, match: Match) -> Fit:
        offer = self.offer(match)
        if not offer:
            return Fit.NONE
        return Fit.OWN if self._guesses or not offer.origin.startswith("from") else Fit.BORROWED

    def _offer_for(self, operation: Operation, must_be_exact: bool) -> Offer | None:
        def allowed(options: Iterable[Timed]) -> list[Timed]:
            dispatches = ((option, Dispatch(operation, option.config)) for option in options)
            return [
                o
                for o, d in dispatches
                if not must_be_exact or not recipe_of(o.config).error_bound(d)
            ]

        def adapted(options: Iterable[Timed]) -> list[Timed]:
            configs = ((o, nearest_config(operation, self.target, o.config)) for o in options)
            return allowed(Timed(config, option.runtime_ms) for option, config in configs if config)

        own = _most_like(operation, self._by_shape.get(operation.as_in_models(), ()))
        if self._elsewhere and (options := adapted(own)):
            return Offer(options, f"measured on {self._elsewhere}, and not on this target")
        if not self._elsewhere and (options := allowed(own)):
            return Offer(options)
        alike = [
            shape for shape in self._by_shape if self._borrows and shape.family == operation.family
        ]
        for shape in sorted(alike, key=lambda shape: shape.distance_to(operation))[:1]:
            options = adapted(
                o for o in _most_like(operation, self._by_shape[shape]) if not o.config.is_stock
            )
            furthest = _BETTER_THAN_A_GUESS if self._guesses else _FURTHEST_LOAN
            if options and shape.distance_to(operation) <= furthest:
                return Offer(options, f"from the nearest shape, {shape.name}")
        found = ranked_candidates(operation, self.target) if self._guesses else []
        options = allowed(Timed(each.config, 1.0) for each in found)[:1]
        return Offer(options, GUESSED) if options else None


def _most_like(operation: Operation, entries: Sequence[Entry]) -> list[Timed]:
    """The options of those that are most like it. A split-k entry is a matmul's too."""

    def likeness(entry: Entry) -> tuple[bool, bool]:
        constants = (
            [each.is_constant for each in op.inputs] for op in (entry.operation, operation)
        )
        return next(constants) == next(constants), entry.operation.epilogue == operation.epilogue

    best = max(map(likeness, entries), default=None)
    return [option for entry in entries if likeness(entry) == best for option in entry.options]


def best_plan(sites: Sequence[Site], configs: Configs, unmatched: str) -> Plan:
    """`unmatched` is the reason to give for an op that has no config."""
    target = configs.target
    offers = [configs.offer(site.match) if site.match else None for site in sites]
    offered = [
        (s.match.operation, o.options) for s, o in zip(sites, offers, strict=True) if s.match and o
    ]
    sets = [tuple(backend_of(target).target_flags(target))]
    for operation, options in offered:
        sets.extend(tuple(flags_for(Dispatch(operation, o.config), target)) for o in options)

    def under(flags: Flags, operation: Operation, options: Sequence[Timed]) -> Timed | None:
        usable = [o for o in options if holds_under(Dispatch(operation, o.config), target, flags)]
        return min(usable, key=lambda option: option.runtime_ms, default=None)

    def total(flags: Flags) -> tuple[float, int]:
        """The time, then the number of ops that are left without a config."""
        found = [(under(flags, *each), each[1]) for each in offered]
        # An op that was not timed under these flags is taken to be as slow as it ever was.
        timed = [best or max(options, key=lambda o: o.runtime_ms) for best, options in found]
        return sum(each.runtime_ms for each in timed), sum(not best for best, _ in found)

    flags, choices = min(dict.fromkeys(sets), key=total), []
    for site, offer in zip(sites, offers, strict=True):
        if not site.match or not offer:
            choices.append(Choice(site, reason=site.reason or unmatched))
        elif best := under(flags, site.match.operation, offer.options):
            choices.append(Choice(site, best.config, origin=offer.origin))
        else:
            reason = "none of its configs holds under the flags that suit the model"
            choices.append(Choice(site, reason=reason))
    return Plan(flags, _with_one_layout(choices, target))


def _with_one_layout(choices: Sequence[Choice], target: Target) -> list[Choice]:
    """Ops that read the same weights pack them as the largest does, so that there is one copy."""
    leaders: dict[str, tuple[Operation, Config]] = {}
    ours = [
        (c.site.weights, c.site.match.operation, c.config)
        for c in choices
        if c.site.match and c.config
    ]
    for weights, operation, config in sorted(ours, key=lambda each: each[1].flops):
        if weights and not config.is_stock:
            leaders[weights] = operation, config

    def following(choice: Choice) -> Choice:
        own, match = choice.config, choice.site.match
        if not own or not match or choice.site.weights not in leaders:
            return choice
        operation, config = leaders[choice.site.weights]
        config = recipe_of(own).packing_like(own, config)
        if config == own:
            return choice
        with suppress(ProfilerError):
            check_config(Dispatch(match.operation, config), target)
            return Choice(
                choice.site, config, origin=f"not measured: it packs as {operation.name} does"
            )
        return choice

    return list(map(following, choices))


def stored_entries_for(store_path: Path, setting: str) -> list[Entry]:
    if not store_path.is_file():
        return []
    with Store(store_path) as store:
        groups = (exportable(store.records(setting, each)) for each in store.operations(setting))
        return [for_a_model(each) for records in groups if (each := best_entry(store, records))]


def for_a_model(stated: TunedEntry) -> Entry:
    """An op that is left to IREE costs its neighbours their layout, so IREE has to win clearly."""
    entry = parse_entry(stated)
    options = (
        replace(o, runtime_ms=o.runtime_ms * _STOCK_HANDICAP) if o.config.is_stock else o
        for o in entry.options
    )
    return replace(entry, options=tuple(options))
