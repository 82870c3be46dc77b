"""Spending one operation's budget: baselines, trials, a play-off and the final race."""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import dist, isfinite, log2

from ..backends.registry import backend_of, program_for
from ..core.config import Config, Dispatch
from ..core.errors import ProfilerError
from ..core.operation import Operation
from ..generators.configs import candidates
from ..generators.sweep import Problem
from ..measure.reference import OperationWorkload
from ..measure.statistics import MIN_ROUNDS
from ..measure.timer import SAMPLE_SECONDS
from .final import final_race, finalists
from .laboratory import Laboratory
from .result import TuneResult, result_from, summarize
from .store import text_key
from .strategies import STRATEGIES, Strategy, check_strategy
from .trials import Trials

_CONFIGS_A_JOB = 6
_LARGEST_BATCH = 24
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
    """Of IREE's stock modes, try only the default."""

    def __post_init__(self) -> None:
        if not isfinite(self.budget) or self.budget <= 0:
            raise ProfilerError(
                f"the budget must be a positive number of seconds, not {self.budget}."
            )
        check_strategy(self.strategy)


@dataclass(frozen=True)
class SearchProgress:
    operation: Operation
    trials: int
    best_seconds: float | None
    deadline: float
    """On the clock of `time.monotonic`."""


Observer = Callable[[SearchProgress], None]


def batch_size(jobs: int) -> int:
    """Enough configs to spread the compiler's start-up, and few enough to learn between batches."""
    return min(_LARGEST_BATCH, _CONFIGS_A_JOB * jobs)


class Search:
    def __init__(
        self, laboratory: Laboratory, problem: Problem, options: SearchOptions, observer: Observer
    ) -> None:
        self._laboratory, self._options, self._observer = laboratory, options, observer
        self._operation, self._slices = problem.operation, problem.slices
        parts = [
            laboratory.run.setting,
            self._operation.name,
            self._slices,
            options.strategy,
            options.seed,
            *["lean"] * options.lean,
        ]
        self._key = hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]

    def stored(self, least_budget: float) -> TuneResult | None:
        """The result of this search, if it has finished with at least that budget."""
        summary = self._laboratory.store.search(self._key)[1]
        if not summary or summary["budget"] < least_budget:
            return None
        result = result_from(self._laboratory, self._operation, summary, from_store=True)
        is_current = result.config and summary["program"] == self._key_of_today(result.config)
        return result if is_current else None

    def run(self) -> TuneResult:
        laboratory, budget = self._laboratory, self._options.budget
        if result := self.stored(budget):
            return result
        spent, summary = laboratory.store.search(self._key)
        if summary and summary["budget"] >= budget:
            spent = 0  # Another release emitted other IR, so the search starts anew.
        self._started = time.monotonic() - spent
        # A little is kept for storing the result.
        self._deadline = self._started + budget * 0.99 - 0.1
        laboratory.runner.use(OperationWorkload(self._operation))
        trials = Trials(laboratory, self._operation, self._key, self._started)
        self._explore(trials)
        trials.play_off(_PLAY_OFF_CONFIGS, self._deadline - self._final_seconds(trials))
        self._checkpoint(trials)
        outcome = final_race(laboratory, trials, self._deadline)
        spent = time.monotonic() - self._started
        summary = summarize(outcome, len(trials.standings), spent, budget)
        laboratory.store.save_search(
            self._key, laboratory.run, self._operation, spent, summary if outcome else None
        )
        return result_from(laboratory, self._operation, summary, from_store=False)

    def _key_of_today(self, config: Config) -> str:
        return text_key(program_for(Dispatch(self._operation, config), self._laboratory.target))

    def _explore(self, trials: Trials) -> None:
        target, options = self._laboratory.target, self._options
        found = candidates(self._operation, target, self._slices)
        strategy = STRATEGIES[options.strategy](found, self._hints(), options.seed)
        self._checkpoint(trials, strategy)
        stock = backend_of(target).stock_configs(target)[: 1 if options.lean else None]
        if untried := [config for config in stock if config not in trials.standings]:
            # The first batch is small, since nothing is known yet of what a trial costs.
            trials.attempt([*strategy.propose(1 if options.budget < 5 else 4), *untried])
            self._checkpoint(trials, strategy)
        full_batch = batch_size(self._laboratory.compiler.jobs)
        trial_seconds = 0.25 + 6 * min(trials.best_score, 60)
        while True:
            reserve = self._final_seconds(trials) + _PLAY_OFF_SHARE * options.budget
            affordable = int((self._deadline - reserve - time.monotonic()) / trial_seconds)
            if not trials.ranked(stock=False) and len(trials.standings) < len(stock) + 8:
                affordable = max(
                    affordable, 2
                )  # One working candidate is owed, whatever the budget.
            configs = strategy.propose(min(full_batch, affordable)) if affordable >= 2 else []
            if not configs:
                return
            began = time.monotonic()
            trials.attempt(configs)
            trial_seconds = (trial_seconds + (time.monotonic() - began) / len(configs)) / 2
            self._checkpoint(trials, strategy)

    def _final_seconds(self, trials: Trials) -> float:
        """What the final race needs at the least, or its share of the budget."""
        scores = [trials.score(config) for config in finalists(trials)]
        scores += scores[:1]  # numpy takes about as long as the best.
        a_round = sum(score + min(score, 0.05) + SAMPLE_SECONDS for score in scores)
        rounds = max((MIN_ROUNDS + 2) * a_round, _FINAL_SHARE * self._options.budget)
        return _FINAL_BUILD_SECONDS + rounds

    def _checkpoint(self, trials: Trials, strategy: Strategy | None = None) -> None:
        laboratory, spent = self._laboratory, time.monotonic() - self._started
        if strategy:
            for config in trials.standings:
                strategy.tell(config, trials.score_of_code(config))
        laboratory.store.save_search(self._key, laboratory.run, self._operation, spent, None)
        best = trials.best_score if isfinite(trials.best_score) else None
        self._observer(SearchProgress(self._operation, len(trials.standings), best, self._deadline))

    def _hints(self) -> Sequence[Config]:
        """The winners of the nearest shapes that have the same types and layout."""
        own, laboratory = self._operation, self._laboratory

        def place(operation: Operation) -> list[float]:
            return [log2(size) for size in (operation.m, operation.n, operation.k)]

        def family(operation: Operation) -> tuple[str, ...]:
            return operation.input_type, operation.result_type, operation.layout

        winners = [r.measurement.dispatch for r in laboratory.store.winners(laboratory.run.setting)]
        alike = [d for d in winners if family(d.operation) == family(own) and not d.config.is_stock]
        alike.sort(key=lambda dispatch: dist(place(dispatch.operation), place(own)))
        return [dispatch.config for dispatch in alike[:_HINTS]]
