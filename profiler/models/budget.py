"""Spending a model's budget on its operations, where the time is."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..backends.registry import program_for
from ..core.config import DEFAULT_CONFIG, Config, Dispatch
from ..core.operation import Operation
from ..core.target import Target
from ..generators.configs import candidates
from ..generators.sweep import Problem
from ..measure.reference import OperationWorkload
from ..steps.tune import Tuned, described
from ..tuning.export import best_of, entry
from ..tuning.laboratory import Laboratory
from ..tuning.search import Observer, Search, SearchOptions
from ..tuning.store import Phase

# Less than this is gone before the default, a batch of candidates and the final race have run.
_SHORTEST_SEARCH = 5.0
# A stored search is continued only if it can get this many times the time that it had.
_WORTH_CONTINUING = 2.0
_SURVEY_ROUNDS, _SURVEY_SECONDS = 3, 0.1


@dataclass(frozen=True)
class FirstLook:
    default_seconds: float
    """0 where the default does not work."""
    best_seconds: float
    entry: dict[str, Any] | None


def survey(
    laboratory: Laboratory, guesses: Mapping[Operation, Config | None]
) -> dict[Operation, FirstLook]:
    """Time IREE's default and a guess, or the cost model's, so that no op goes without a config."""
    target, looks = laboratory.target, {}
    dispatches = [
        Dispatch(operation, config)
        for operation, guess in guesses.items()
        for config in (DEFAULT_CONFIG, guess or _most_promising(operation, target))
    ]
    everyone = laboratory.enter({each: program_for(each, target) for each in dispatches})
    for operation in guesses:
        entrants = [entrant for entrant in everyone if entrant.dispatch.operation == operation]
        laboratory.runner.use(OperationWorkload(operation))
        with laboratory.quiet():
            laboratory.race(entrants, 1, _SURVEY_ROUNDS, time.monotonic() + _SURVEY_SECONDS)
            for entrant in sorted(entrants, key=lambda e: e.lane.seconds if e.is_running else 0):
                entrant.verify(laboratory.runner)
                if entrant.is_running:
                    break
        records = laboratory.save(Phase.SEARCH, entrants)
        best = best_of(records)
        looks[operation] = FirstLook(
            records[0].measurement.seconds or 0,
            (best.measurement.seconds or 0) if best else 0,
            entry(laboratory.store, best, records) if best else None,
        )
    return looks


def _most_promising(operation: Operation, target: Target) -> Config:
    return next((each.config for each in candidates(operation, target)), DEFAULT_CONFIG)


def pooled(weights: Mapping[Operation, float]) -> dict[Operation, float]:
    """Operations that differ only in their tails share the search of the heaviest."""
    alike: dict[Operation, list[Operation]] = defaultdict(list)
    for operation in weights:
        alike[replace(operation, tail=())].append(operation)
    return {
        max(group, key=weights.__getitem__): sum(weights[each] for each in group) or 1e-9
        for group in alike.values()
    }


def spend(
    laboratory: Laboratory,
    weights: Mapping[Operation, float],
    options: SearchOptions,
    deadline: float,
    observer: Observer,
) -> Iterator[Tuned]:
    """The heaviest first. When time is short, the lightest get only what the store has."""
    waiting = sorted(weights, key=lambda operation: -weights[operation])
    while waiting:
        operation, left = waiting[0], deadline - time.monotonic()
        # Each that can be afforded gets the shortest search, and the rest goes by weight.
        afforded = waiting[: max(1, int(left / _SHORTEST_SEARCH))]
        share = weights[operation] / sum(weights[each] for each in afforded)
        budget = _SHORTEST_SEARCH + max(0, left - _SHORTEST_SEARCH * len(afforded)) * share
        # IREE's other modes are raced on the whole model, where they can pack weights ahead too.
        full, lean = (
            Search(
                laboratory, Problem(operation), replace(options, budget=budget, lean=x), observer
            )
            for x in (False, True)
        )
        has_time = left >= _SHORTEST_SEARCH
        least = budget / _WORTH_CONTINUING * has_time
        if result := full.stored(least) or lean.stored(least) or (has_time and lean.run()):
            yield described(laboratory, result)
        del waiting[0]
