"""Spending a model's budget on its operations, where the time is."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ..core.target import Target
from ..executors.session import Session
from ..generators.configs import candidates
from ..generators.sweep import Problem
from ..measure.evaluation import Rounds
from ..measure.verify import OperationWorkload
from ..operations.base import Operation
from ..recipes.config import DEFAULT_CONFIG, Config, Dispatch
from ..recipes.programs import program_for
from ..results.store import Phase
from ..results.tuned_json import TunedEntry
from ..results.winners import best_entry, best_of
from ..search.search import Observer, Search, SearchOptions
from ..search.tuned import Tuned, described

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
    entry: TunedEntry | None


def survey(
    session: Session, guesses: Mapping[Operation, Config | None]
) -> dict[Operation, FirstLook]:
    """Time IREE's default and a guess, or the cost model's, so that no op goes without a config."""
    target, looks = session.target, {}
    dispatches = [
        Dispatch(operation, config)
        for operation, guess in guesses.items()
        for config in (DEFAULT_CONFIG, guess or _most_promising(operation, target))
    ]
    everyone = session.build({each: program_for(each, target) for each in dispatches})
    for operation in guesses:
        trials = [trial for trial in everyone if trial.label.operation == operation]
        session.runner.use(OperationWorkload(operation))
        with session.exclusive():
            session.race(trials, Rounds(1, _SURVEY_ROUNDS, session.clock() + _SURVEY_SECONDS))
            for trial in sorted(trials, key=lambda e: e.timing.seconds if e.is_running else 0):
                session.verify([trial])
                if trial.is_running:
                    break
        records = session.save(Phase.SEARCH, trials)
        best = best_of(records)
        looks[operation] = FirstLook(
            records[0].measurement.seconds or 0,
            (best.measurement.seconds or 0) if best else 0,
            best_entry(session.store, records),
        )
    return looks


def _most_promising(operation: Operation, target: Target) -> Config:
    return next((each.config for each in candidates(operation, target)), DEFAULT_CONFIG)


def pooled(weights: Mapping[Operation, float]) -> dict[Operation, float]:
    """Operations that differ only in their epilogues share the search of the heaviest."""
    alike: dict[Operation, list[Operation]] = defaultdict(list)
    for operation in weights:
        alike[operation.without_epilogue()].append(operation)
    return {
        max(group, key=weights.__getitem__): sum(weights[each] for each in group) or 1e-9
        for group in alike.values()
    }


def spend(
    session: Session,
    weights: Mapping[Operation, float],
    options: SearchOptions,
    deadline: float,
    observer: Observer,
) -> Iterator[Tuned]:
    """The heaviest first. When time is short, the lightest get only what the store has."""
    waiting = sorted(weights, key=lambda operation: -weights[operation])
    while waiting:
        operation, left = waiting[0], deadline - session.clock()
        # Each that can be afforded gets the shortest search, and the rest goes by weight.
        afforded = waiting[: max(1, int(left / _SHORTEST_SEARCH))]
        share = weights[operation] / sum(weights[each] for each in afforded)
        budget = _SHORTEST_SEARCH + max(0, left - _SHORTEST_SEARCH * len(afforded)) * share
        # IREE's other modes are raced on the whole model, where they can pack weights ahead too.
        full, lean = (
            Search(session, Problem(operation), replace(options, budget=budget, lean=x), observer)
            for x in (False, True)
        )
        has_time = left >= _SHORTEST_SEARCH
        least = budget / _WORTH_CONTINUING if has_time else 0
        if result := full.stored(least) or lean.stored(least) or (has_time and lean.run()):
            yield described(session, result)
        del waiting[0]
