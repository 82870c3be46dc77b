"""The search stage: spending a model's budget on its operations, where the time is."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ...core.sizes import value_at, variables_of
from ...executors.session import Session
from ...generators.configs import first_guesses
from ...generators.sweep import Problem
from ...measure.evaluation import Rounds
from ...operations.base import Operation
from ...recipes.config import DEFAULT_CONFIG, Config, Dispatch
from ...recipes.programs import program_for
from ...results.store import Phase
from ...results.tuned_json import TunedEntry, parse_entry
from ...results.winners import best_entry
from ...search.search import Observer, Search, SearchOptions
from ...search.tuned import Tuned, described
from ..planning.plan import Plan
from ..result import ModelOp, ModelProfile
from ..signature import timed_points
from .job import Job

# Less than this is gone before the default, a batch of candidates and the final race have run.
_SHORTEST_SEARCH = 5.0
# A stored search is continued only if it can get this many times the time that it had.
_WORTH_CONTINUING = 2.0
_SURVEY_ROUNDS, _SURVEY_SECONDS = 5, 0.25


_SECONDS_A_GUESS, _SURVEY_SHARE, _MOST_GUESSES = 0.3, 0.45, 8
# Each operation takes about this long to check in the model, and to time with a borrowed config.
_SECONDS_TO_CHECK, _SECONDS_TO_BORROW = 0.3, 0.5


@dataclass(frozen=True)
class FirstLook:
    default_seconds: float
    """This is 0 where IREE's default does not work."""
    entry: TunedEntry | None


@dataclass(frozen=True)
class Findings:
    """The best configs of a model's operations, and their times in and outside the model."""

    entries: Sequence[TunedEntry]
    shares: Mapping[Operation, float]
    counts: Mapping[Operation, int]
    looks: Mapping[Operation, FirstLook]

    def with_times(self, ops: Sequence[ModelOp]) -> list[ModelOp]:
        by_name, timed = {operation.name: operation for operation in self.counts}, []
        entries = map(parse_entry, self.entries)
        times = {(e.operation.name, o.config): o.runtime_ms for e in entries for o in e.options}
        for op in ops:
            if op.config and op.config.is_stock:
                op = replace(op, applied=False, reason="nothing beat IREE's own choice")
            if operation := by_name.get(op.name):
                op = replace(
                    op,
                    share=self.shares[operation] * op.count / self.counts[operation],
                    default_ms=self.looks[operation].default_seconds * 1e3,
                    runtime_ms=times.get((op.name, op.config)) if op.config else None,
                )
            timed.append(op)
        return sorted(timed, key=lambda op: -(op.share or 0))


def search(
    session: Session, job: Job, draft: Plan, profile: ModelProfile | None, reserved_seconds: float
) -> Findings:
    """Time a few guesses for each operation, and then search where the draft's time goes."""
    operations = [part.operation for part in draft.parts if part.operation]
    counts = Counter(each.canonical() for each in operations)
    shares = _shares_of(operations, profile)
    job.listener.survey(
        [ModelOp(op.name, counts[op], None, False, share=shares[op]) for op in shares]
    )
    job.listener.step("Timing the model's operations")
    options = replace(job.options, typical=_typical_sizes(operations, job))
    seconds = job.seconds_left - reserved_seconds - _SECONDS_TO_CHECK * len(counts)
    deadline = session.clock() + seconds
    spare = max(0, _SURVEY_SHARE * seconds / _SECONDS_A_GUESS - 2 * len(counts))
    guesses = {
        op: first_guesses(op, session.target, min(_MOST_GUESSES, 1 + round(spare * shares[op])))
        for op in counts
    }
    looks = _survey(session, guesses, options)
    leaders = _pooled({op: shares[op] for op in counts if guesses[op]})
    deadline -= _SECONDS_TO_BORROW * (len(counts) - len(leaders))
    searches = list(spend(session, leaders, options, deadline, job.listener.search))
    found = {each.result.operation: each.entry for each in searches}
    winners = {each.result.operation.without_epilogue(): each.result.config for each in searches}
    borrowed = {op: winners.get(op.without_epilogue()) for op in counts if op not in found}
    looks |= _survey(
        session, {op: [c] for op, c in borrowed.items() if c and not c.is_stock}, options
    )
    entries = [entry for op in counts if (entry := found.get(op) or looks[op].entry)]
    return Findings(entries, shares, counts, looks)


def _typical_sizes(
    operations: Sequence[Operation], job: Job
) -> dict[Operation, list[dict[str, int]]]:
    """Give each operation the sizes that it has in the user's typical calls."""
    points = timed_points(job.model.inputs, job.typical) if job.typical else []
    return {
        op.canonical(): [{name: value_at(size, at) for name, size in op.ranges} for at in points]
        for op in operations
        if op.ranges and points and set(variables_of(s for _, s in op.ranges)) <= set(points[0])
    }


def _survey(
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
        default_seconds = records[0].measurement.seconds or 0
        looks[operation] = FirstLook(default_seconds, best_entry(session.store, records))
    return looks


def _pooled(weights: Mapping[Operation, float]) -> dict[Operation, float]:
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
    """Search the heaviest operations first. When time is short, the lightest get only what the
    store has."""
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


def _shares_of(
    operations: Sequence[Operation], profile: ModelProfile | None
) -> dict[Operation, float]:
    """Return each operation's share of the time, the largest first. One that the profile lacks,
    such as another entry point's, gets its share of the work."""
    work, timed = Counter[Operation](), defaultdict[str, float](float)
    for each in operations:
        work[each.canonical()] += each.flops + 4 * each.bytes
    for row in profile.dispatches if profile else ():
        timed[row.operation or ""] += row.share
    shares = {op: timed[op.name] or own / work.total() for op, own in work.items()}
    whole = max(1, sum(shares.values()))
    return {op: shares[op] / whole for op in sorted(shares, key=lambda op: -shares[op])}
