"""Spending a model's budget on its operations, where the time is."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..executors.session import Session
from ..generators.sweep import Problem
from ..measure.evaluation import Rounds
from ..operations.base import Operation
from ..recipes.config import DEFAULT_CONFIG, Config, Dispatch
from ..recipes.programs import program_for
from ..results.store import Phase
from ..results.tuned_json import TunedEntry, parse_entry
from ..results.winners import best_entry, best_of
from ..search.search import Observer, Search, SearchOptions
from ..search.tuned import Tuned, described
from .builds import Rewritten
from .profiling import ModelProfile
from .result import ModelOp

# Less than this is gone before the default, a batch of candidates and the final race have run.
_SHORTEST_SEARCH = 5.0
# A stored search is continued only if it can get this many times the time that it had.
_WORTH_CONTINUING = 2.0
_SURVEY_ROUNDS, _SURVEY_SECONDS = 5, 0.25


@dataclass(frozen=True)
class FirstLook:
    default_seconds: float
    """0 where the default does not work."""
    best_seconds: float
    entry: TunedEntry | None


def survey(
    session: Session, guesses: Mapping[Operation, Sequence[Config]], options: SearchOptions
) -> dict[Operation, FirstLook]:
    """Time IREE's default and a few guesses, so that no op goes without a verified config."""
    target, looks = session.target, {}
    dispatches = [
        Dispatch(op, config) for op, own in guesses.items() for config in (DEFAULT_CONFIG, *own)
    ]
    everyone = session.build({each: program_for(each, target) for each in dispatches})
    for operation in guesses:
        trials = [trial for trial in everyone if trial.label.operation == operation]
        session.runner.use(options.workload(operation))
        with session.exclusive():
            session.race(trials, Rounds(1, _SURVEY_ROUNDS, session.clock() + _SURVEY_SECONDS))
            for trial in sorted(trials, key=lambda e: e.timing.seconds if e.is_running else 0):
                session.verify([trial])
                if trial.is_running and not trial.label.config.is_stock:
                    break
        records = session.save(Phase.SEARCH, trials)
        best = best_of(records)
        looks[operation] = FirstLook(
            records[0].measurement.seconds or 0,
            (best.measurement.seconds or 0) if best else 0,
            best_entry(session.store, records),
        )
    return looks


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


def shares_of(draft: Rewritten, profile: ModelProfile | None) -> dict[Operation, float]:
    """Each operation's share of the time, the largest first. What the profile lacks, such as
    another entry point's, goes by its work."""
    work, timed = Counter[Operation](), defaultdict[str, float](float)
    for each in draft.placed:
        if each.operation:
            work[each.operation.canonical()] += each.operation.flops + 4 * each.operation.bytes
    for row in profile.dispatches if profile else ():
        timed[row.operation or ""] += row.share
    shares = {op: timed[op.name] or own / work.total() for op, own in work.items()}
    whole = max(1, sum(shares.values()))
    return {op: shares[op] / whole for op in sorted(shares, key=lambda op: -shares[op])}


def with_times(
    ops: Sequence[ModelOp],
    counts: Mapping[Operation, int],
    shares: Mapping[Operation, float],
    looks: Mapping[Operation, FirstLook],
    entries: Sequence[TunedEntry],
) -> list[ModelOp]:
    by_name, timed = {operation.name: operation for operation in counts}, []
    times = {
        (e.operation.name, o.config): o.runtime_ms
        for e in map(parse_entry, entries)
        for o in e.options
    }
    for op in ops:
        if op.config and op.config.is_stock:
            op = replace(op, applied=False, reason="nothing beat IREE's own choice")
        if operation := by_name.get(op.name):
            op = replace(
                op,
                share=shares[operation] * op.count / counts[operation],
                default_ms=looks[operation].default_seconds * 1e3,
                runtime_ms=times.get((op.name, op.config)) if op.config else None,
            )
        timed.append(op)
    return sorted(timed, key=lambda op: -(op.share or 0))
