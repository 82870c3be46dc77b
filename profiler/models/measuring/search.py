"""The search stage: spending a model's budget on its operations, where the time is."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf, isqrt

from ...core.sizes import FOUND, value_at, variables_of
from ...executors.session import Session
from ...generators.configs import first_guesses
from ...generators.sweep import Problem
from ...measure.evaluation import Rounds
from ...operations.base import Operation
from ...recipes.config import DEFAULT_CONFIG, Config, Dispatch, parse_config
from ...recipes.programs import program_for
from ...results.store import Phase, Record
from ...results.tuned_json import TunedEntry
from ...results.winners import best_entry, best_of
from ...search.search import Observer, Search, SearchOptions
from ...search.tuned import Tuned, described
from ..planning.plan import Plan
from ..result import ModelOp, ModelProfile
from ..signature import distinct_points, timed_points
from .contest import Contest
from .job import Job

# Less than this is gone before the default, a batch of candidates and the final race have run.
_SHORTEST_SEARCH = 5.0
# A stored search is continued only if it can get this many times the time that it had.
_WORTH_CONTINUING = 2.0
_SURVEY_ROUNDS, _SURVEY_SECONDS = 5, 0.25
_SECONDS_A_GUESS, _SURVEY_SHARE, _MOST_GUESSES = 0.3, 0.45, 8
# This many operations are surveyed between two looks at the clock.
_SURVEY_GROUP = 3
_SECONDS_TO_BORROW = 1.0
# An operation with less of the model's time than this has nothing to give.
_SMALLEST_SHARE = 0.005


@dataclass(frozen=True)
class Findings:
    """These are the best configs of the operations that a search reached."""

    entries: Sequence[TunedEntry] = ()
    default_ms: Mapping[str, float] = field(default_factory=dict)
    """IREE's default takes this long for each operation on its own."""

    def changes(self, plan: Plan) -> bool:
        winners = {entry.operation: parse_config(entry.config) for entry in self.entries}
        return any(winners.get(part.name, part.config) != part.config for part in plan.parts)


def search(contest: Contest, draft: Plan, profile: ModelProfile | None) -> Findings:
    """Time a few guesses for each operation, and then search where the draft's time goes."""
    session, job = contest.session, contest.job
    assert job.search
    seconds = job.seconds_left - contest.seconds_to_finish
    operations = [part.operation for part in draft.parts if part.operation]
    counts = Counter(each.canonical() for each in operations)
    shares = {op: s for op, s in shares_of(operations, profile).items() if s >= _SMALLEST_SHARE}
    job.listener.survey(
        [ModelOp(op.name, counts[op], None, False, share=shares[op]) for op in shares]
    )
    job.listener.step("Timing the model's operations")
    options = replace(job.search, typical=_typical_sizes(operations, job))
    if seconds < _SHORTEST_SEARCH:
        contest.notes.append("the budget left no time for a search")
        return _timed_as_planned(session, list(shares)[:_SURVEY_GROUP], draft, options)
    deadline = session.clock() + seconds
    # The survey can afford this many more guesses, after two trials for each operation.
    spare = max(0, _SURVEY_SHARE * seconds / _SECONDS_A_GUESS - 2 * len(shares))
    guesses = {
        op: first_guesses(op, session.target, min(_MOST_GUESSES, 1 + round(spare * share)))
        for op, share in shares.items()
    }
    # The draft's config may be the verified winner of an earlier search.
    planned = _planned_configs(draft)
    guesses = {op: list(dict.fromkeys(planned.get(op.name, []) + guesses[op])) for op in guesses}
    surveyed = _survey(session, guesses, options, deadline)
    search_weights = _merged_by_shape({op: shares[op] for op in shares if guesses[op]})
    searching_ends = deadline - _SECONDS_TO_BORROW * (len(shares) - len(search_weights))
    searches = list(
        search_within_budget(session, search_weights, options, searching_ends, job.listener.search)
    )
    found = {each.result.operation: each.entry for each in searches}
    winners = {each.result.operation.without_epilogue(): each.result.config for each in searches}
    # A borrowed winner has to beat the operation's own best guess in the same rounds.
    rematches = {
        op: list(dict.fromkeys([borrowed, *_best_config(surveyed.get(op, ()))]))
        for op in shares
        if op not in found and (borrowed := winners.get(op.without_epilogue()))
        if not borrowed.is_stock
    }
    surveyed |= _survey(session, rematches, options, deadline)
    entries = (found.get(op) or best_entry(session.store, surveyed.get(op, ())) for op in shares)
    return Findings(list(filter(None, entries)), _default_ms(surveyed))


def _planned_configs(plan: Plan) -> dict[str, list[Config]]:
    return {part.name: [part.config] for part in plan.parts if part.config and part.is_replaced}


def _timed_as_planned(
    session: Session, operations: Sequence[Operation], plan: Plan, options: SearchOptions
) -> Findings:
    """Any budget leaves results in the store. Only those that need no new build are returned."""
    planned = _planned_configs(plan)
    surveyed = _survey(session, {op: planned.get(op.name, []) for op in operations}, options, inf)
    entries = filter(None, (best_entry(session.store, records) for records in surveyed.values()))
    return Findings([e for e in entries if not Findings([e]).changes(plan)], _default_ms(surveyed))


def _default_ms(surveyed: Mapping[Operation, Sequence[Record]]) -> dict[str, float]:
    seconds = {op.name: records[0].measurement.seconds for op, records in surveyed.items()}
    return {name: each * 1e3 for name, each in seconds.items() if each}


def _best_config(records: Sequence[Record]) -> list[Config]:
    best = best_of(records)
    configs = [best.measurement.dispatch.config] if best else []
    return [config for config in configs if not config.is_stock]


def _typical_sizes(
    operations: Sequence[Operation], job: Job
) -> dict[Operation, list[dict[str, int]]]:
    """Give each operation the sizes that it has in the user's typical calls. A size that depends on
    values is timed in the middle of its range, since the top is only a limit."""
    points, typical = timed_points(job.model.inputs, job.typical), {}
    for op in operations:
        variables = variables_of(size for _, size in op.ranges)
        found = {each: isqrt(each.high) for each in variables if each.name.startswith(FOUND)}
        if variables and (job.typical or found) and set(variables) <= {*points[0], *found}:
            calls = distinct_points(
                {each: (at | found)[each] for each in variables} for at in points
            )
            typical[op.canonical()] = [
                {name: value_at(size, at) for name, size in op.ranges} for at in calls
            ]
    return typical


def _survey(
    session: Session,
    guesses: Mapping[Operation, Sequence[Config]],
    options: SearchOptions,
    deadline: float,
) -> dict[Operation, list[Record]]:
    """Time IREE's default and some guesses for each operation in turn, while there is time.
    The default's record comes first."""
    operations, surveyed, group_seconds = list(guesses), {}, 0.0
    for start in range(0, len(operations), _SURVEY_GROUP):
        group, began = operations[start : start + _SURVEY_GROUP], session.clock()
        if began + group_seconds > deadline:
            break
        dispatches = [Dispatch(op, each) for op in group for each in (DEFAULT_CONFIG, *guesses[op])]
        all_trials = session.build({each: program_for(each, session.target) for each in dispatches})
        for operation in group:
            trials = [trial for trial in all_trials if trial.label.operation == operation]
            session.runner.use(options.workload(operation))
            with session.exclusive():
                session.race(trials, Rounds(1, _SURVEY_ROUNDS, session.clock() + _SURVEY_SECONDS))
                for trial in sorted(trials, key=lambda e: e.timing.seconds if e.is_running else 0):
                    session.verify([trial])
                    if trial.is_running and not trial.label.config.is_stock:
                        break
            surveyed[operation] = session.save(Phase.SEARCH, trials)
        group_seconds = session.clock() - began
    return surveyed


def _merged_by_shape(weights: Mapping[Operation, float]) -> dict[Operation, float]:
    """Operations that differ only in their epilogues share the search of the heaviest."""
    alike: dict[Operation, list[Operation]] = defaultdict(list)
    for operation in weights:
        alike[operation.without_epilogue()].append(operation)
    return {
        max(group, key=weights.__getitem__): sum(weights[each] for each in group) or 1e-9
        for group in alike.values()
    }


def search_within_budget(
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
        affordable = waiting[: max(1, int(left / _SHORTEST_SEARCH))]
        share = weights[operation] / sum(weights[each] for each in affordable)
        budget = _SHORTEST_SEARCH + max(0, left - _SHORTEST_SEARCH * len(affordable)) * share
        # IREE's other modes are raced on the whole model, where they can pack weights ahead too.
        full, lean = (
            Search(session, Problem(operation), replace(options, budget=budget, lean=x), observer)
            for x in (False, True)
        )
        has_time = left >= _SHORTEST_SEARCH
        least = budget / _WORTH_CONTINUING if has_time else 0
        result = full.stored(least) or lean.stored(least)
        if not result and has_time:
            result = lean.run()
        if result:
            yield described(session, result)
        del waiting[0]


def shares_of(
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
