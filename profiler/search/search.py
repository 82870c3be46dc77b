"""Spending one operation's budget: baselines, trials, a play-off and the final race."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import dist, isfinite

from ..core.errors import ProfilerError
from ..executors.session import Session
from ..generators.configs import candidates
from ..generators.sweep import Problem
from ..measure.verdict import allowance_for
from ..measure.verify import OperationWorkload
from ..operations.base import Operation
from ..recipes.config import Config
from ..recipes.stock import stock_configs
from .final import final_race, library_rivals, seconds_to_race
from .result import TuneResult, result_from, summarize
from .standings import Standings
from .strategies import STRATEGIES, Strategy, check_strategy

_CONFIGS_A_JOB = 6
_LARGEST_BATCH = 24
# A search has converged once this many trials have not beaten its best by this share.
_FRUITLESS_TRIALS, _SMALLEST_GAIN, _SECONDS_TO_CLOSE = 48, 0.01, 3
# Past this many flops for each second of a short budget, IREE's other modes are not tried.
_SHORT_BUDGET, _FLOPS_RATE_FOR_DEFAULT_ONLY = 10, 1e8
# Past this many, the first batch has just one candidate.
_FLOPS_RATE_FOR_ONE_CANDIDATE = 1e9
_HINTS = 2
_PLAY_OFF_CONFIGS = 6
_PLAY_OFF_SHARE, _FINAL_SHARE = 0.12, 0.1
_FINAL_BUILD_SECONDS = 1.0


@dataclass(frozen=True)
class SearchOptions:
    budget: float = 30.0
    strategy: str = "default"
    seed: int = 0
    lean: bool = False
    """A lean search tries only the default among IREE's stock modes."""
    typical: Mapping[Operation, Sequence[Mapping[str, int]]] = field(default_factory=dict)
    """An operation with dynamic shapes is timed at these sizes."""
    uses_whole_budget: bool = False
    """Unless this is set, a search ends once it has stopped finding better configs."""

    def workload(self, operation: Operation) -> OperationWorkload:
        return OperationWorkload(operation, self.typical.get(operation, ()))

    def __post_init__(self) -> None:
        if not isfinite(self.budget) or self.budget < 0:
            raise ProfilerError(
                f"the budget must be 0 or a positive number of seconds, not {self.budget}."
            )
        check_strategy(self.strategy)


@dataclass(frozen=True)
class SearchProgress:
    operation: Operation
    trials: int
    best_seconds: float | None
    deadline: float
    """The deadline is on the runner's clock."""


Observer = Callable[[SearchProgress], None]


def batch_size(jobs: int) -> int:
    """A batch is large enough to spread the compiler's start-up, and small enough to learn from."""
    return min(_LARGEST_BATCH, _CONFIGS_A_JOB * jobs)


class Search:
    def __init__(
        self, session: Session, problem: Problem, options: SearchOptions, observer: Observer
    ) -> None:
        self._session, self._options, self._observer = session, options, observer
        self._operation, self._slices = problem.operation, problem.slices
        self._own_configs = problem.own_configs(session.target)
        parts = [
            session.run.setting,
            self._operation.name,
            self._slices,
            options.strategy,
            options.seed,
            *(["lean"] if options.lean else []),
            *(config.label for config in self._own_configs),
            *options.typical.get(self._operation, ()),
        ]
        self._key = hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]

    def stored(self, least_budget: float) -> TuneResult | None:
        """Return the stored result of this search, if it finished with at least that budget."""
        summary = self._session.store.search(self._key)[1]
        if not summary or summary["budget"] < least_budget:
            return None
        result = result_from(self._session, self._operation, summary, from_store=True)
        return result if result.config else None

    def run(self) -> TuneResult:
        session, budget = self._session, self._options.budget
        if result := self.stored(budget):
            return result
        spent = session.store.search(self._key)[0]
        self._started = self._session.clock() - spent
        # A little is kept for storing the result.
        self._deadline = self._started + budget * 0.99 - 0.1
        session.runner.use(self._options.workload(self._operation))
        is_short_of_time = budget < _SHORT_BUDGET and self._has_more_work(
            _FLOPS_RATE_FOR_DEFAULT_ONLY
        )
        standings = Standings(
            session, self._operation, self._key, self._started, is_short_of_time=is_short_of_time
        )
        has_searched = self._explore(standings)
        standings.play_off(_PLAY_OFF_CONFIGS, self._deadline - self._final_seconds(standings))
        self._checkpoint(standings)
        outcome = final_race(session, standings, self._deadline, allowance_for(budget))
        spent = self._session.clock() - self._started
        summary = summarize(outcome, len(standings.by_config), spent, budget) | {
            "has_searched": has_searched
        }
        final = (
            summary
            if outcome and outcome.is_conclusive and not standings.had_transient_failure
            else None
        )
        session.store.save_search(self._key, session.run, self._operation, spent, final)
        return result_from(session, self._operation, summary, from_store=False)

    def _has_more_work(self, flops_a_second: float) -> bool:
        """Tell whether a CPU operation would overrun the budget at this rate per core."""
        cores = len(self._session.runner.runtime.cpus)
        return bool(cores) and self._operation.flops > self._options.budget * flops_a_second * cores

    def _explore(self, standings: Standings) -> bool:
        """Try configs until time is up. Return False if time ran out after the first batch."""
        target, options = self._session.target, self._options
        found = candidates(self._operation, target, self._slices)
        strategy = STRATEGIES[options.strategy](found, self._hints(), options.seed)
        self._checkpoint(standings, strategy)
        is_short_of_time = standings.is_short_of_time
        stock = stock_configs(target)[: 1 if options.lean or is_short_of_time else None]
        if untried := [
            config for config in (*stock, *self._own_configs) if config not in standings.by_config
        ]:
            # The first batch is small, since nothing is known yet of what a trial costs.
            has_room_for_one = options.budget < 5 or self._has_more_work(
                _FLOPS_RATE_FOR_ONE_CANDIDATE
            )
            is_short = is_short_of_time or (options.budget < _SHORT_BUDGET and not options.lean)
            count = 2 if is_short else 4
            first = [*strategy.propose(1 if has_room_for_one else count), *untried]
            with self._session.preparing():
                # One of these few will be a finalist, so build each alone, as the final race would.
                standings.trials(first, alone=is_short or has_room_for_one)
            standings.attempt(first)
            self._checkpoint(standings, strategy)
        full_batch = batch_size(self._session.compiler.jobs)
        trial_seconds = 0.25 + 6 * min(standings.best_score, 60)
        first_batch, best, trials_at_best = len(standings.by_config), standings.best_score, 0
        while True:
            if standings.best_score < best * (1 - _SMALLEST_GAIN):
                best, trials_at_best = standings.best_score, len(standings.by_config)
            can_converge = options.strategy == "default" and not options.uses_whole_budget
            if can_converge and len(standings.by_config) - trials_at_best >= _FRUITLESS_TRIALS:
                self._deadline = min(
                    self._deadline,
                    self._session.clock() + _SECONDS_TO_CLOSE + self._final_seconds(standings) / 2,
                )
                return True
            reserve = self._final_seconds(standings) + _PLAY_OFF_SHARE * options.budget
            affordable = int((self._deadline - reserve - self._session.clock()) / trial_seconds)
            if not standings.ranked(stock=False) and len(standings.by_config) < len(stock) + 8:
                # Find one working candidate, whatever the budget.
                affordable = max(affordable, 2)
            configs = strategy.propose(min(full_batch, affordable)) if affordable >= 2 else []
            if not configs:
                return (
                    affordable >= 2
                    or len(standings.by_config) > first_batch
                    or len(found) <= first_batch
                )
            began = self._session.clock()
            standings.attempt(configs)
            trial_seconds = (trial_seconds + (self._session.clock() - began) / len(configs)) / 2
            self._checkpoint(standings, strategy)

    def _final_seconds(self, standings: Standings) -> float:
        """Reserve time for the final race, which is at least a share of the budget."""
        rounds = seconds_to_race(standings, len(library_rivals(self._session, self._operation)))
        return _FINAL_BUILD_SECONDS + max(rounds, _FINAL_SHARE * self._options.budget)

    def _checkpoint(self, standings: Standings, strategy: Strategy | None = None) -> None:
        session, spent = self._session, self._session.clock() - self._started
        if strategy:
            for config in standings.by_config:
                strategy.tell(config, standings.score_of_code(config))
        session.store.save_search(self._key, session.run, self._operation, spent, None)
        best = standings.best_score if isfinite(standings.best_score) else None
        self._observer(
            SearchProgress(self._operation, len(standings.by_config), best, self._deadline)
        )

    def _hints(self) -> Sequence[Config]:
        """Return the winners of the nearest shapes that have the same types and layout."""
        own, session = self._operation, self._session

        winners = [r.measurement.dispatch for r in session.store.winners(session.run.setting)]
        alike = [d for d in winners if d.operation.family == own.family and not d.config.is_stock]
        alike.sort(key=lambda dispatch: dist(dispatch.operation.position, own.position))
        return [dispatch.config for dispatch in alike[:_HINTS]]
