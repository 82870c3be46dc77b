"""Trying configs of one operation, and keeping their standings.

The machine's speed drifts, so a config's score is not its own time. It is its ratio to an anchor,
a fast kernel that runs in every round, times what the anchor took when it was chosen.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

from ..backends.registry import backend_of
from ..core.program import Program, Status
from ..executors.session import Session
from ..measure.evaluation import Rounds
from ..measure.trial import Trial, measurement_of
from ..operations.base import Operation
from ..recipes.config import DEFAULT_CONFIG, Config, Dispatch
from ..recipes.programs import program_for
from ..results.store import Phase, text_key

# How much slower than the best a config may be and still get more samples.
_AFTER_ONE_CALL, _AFTER_TWO_ROUNDS = 1.5, 1.07
_LATER_ROUNDS = 3
# A kernel this slow is measured by few samples, and interruptions hardly show in them.
_LONG_SECONDS = 0.1
FAR_BEHIND = 1.4
"""A stock mode that takes this many times as long as a tuned config cannot win by chance."""


@dataclass
class Standing:
    status: Status
    scores: list[float] = field(default_factory=list)
    fingerprint: str = ""

    @property
    def score(self) -> float | None:
        return median(self.scores) if self.scores and not self.status.failed else None


class Standings:
    def __init__(
        self,
        session: Session,
        operation: Operation,
        search_key: str,
        started: float,
        *,
        is_short_of_time: bool = False,
    ) -> None:
        """If time is short, a stock mode that is far behind is not verified."""
        self._started, self.is_short_of_time = started, is_short_of_time
        self._session, self._operation, self._key = session, operation, search_key
        self.by_config: dict[Config, Standing] = {}
        self._anchor: Config | None = None
        self._anchor_seconds = 0.0
        self._trials: dict[tuple[Config, bool], Trial[Dispatch]] = {}
        self.had_transient_failure = False
        """If the machine made a config fail, the search is not stored as finished."""
        self._restore()

    def program(self, config: Config, *, alone: bool) -> Program:
        dispatch = Dispatch(self._operation, config)
        return program_for(dispatch, self._session.target, "main" if alone else None)

    def ranked(self, *, stock: bool) -> list[Config]:
        scores = {
            config: standing.score
            for config, standing in self.by_config.items()
            if standing.score and config.is_stock == stock and standing.status != Status.DUPLICATE
        }
        return sorted(scores, key=lambda config: scores[config])

    def score(self, config: Config) -> float:
        return self.by_config[config].score or float("inf")

    def score_of_code(self, config: Config) -> float | None:
        """Return the config's score, or that of the config whose machine code it repeats."""
        own = self.by_config[config]
        if own.status != Status.DUPLICATE:
            return own.score
        twins = (s.score for s in self.by_config.values() if s.fingerprint == own.fingerprint)
        return next(filter(None, twins), None)

    @property
    def best_score(self) -> float:
        return min(map(self.score, self.by_config), default=float("inf"))

    def is_far_behind(self, config: Config) -> bool:
        """Tell whether the config is a stock mode that a tuned config has beaten by far."""
        tuned = self.ranked(stock=False)[:1]
        return config.is_stock and any(
            FAR_BEHIND * self.score(c) < self.score(config) for c in tuned
        )

    def trials(self, configs: Iterable[Config], *, alone: bool = False) -> list[Trial[Dispatch]]:
        """Return a trial with no samples for each config, compiling those that are new.

        Stock modes have flags of their own, so each is compiled alone. A config that was once
        compiled alone is not compiled again.
        """
        keys = [
            (config, alone or config.is_stock or (config, True) in self._trials)
            for config in dict.fromkeys(configs)
        ]
        for apart in (True, False):
            missing = [key[0] for key in keys if key not in self._trials and key[1] == apart]
            programs = {Dispatch(self._operation, c): self.program(c, alone=apart) for c in missing}
            for trial in self._session.build(programs, alone=apart):
                self._trials[trial.label.config, apart] = trial
        for key in keys:
            self._trials[key] = self._trials[key].reset()
        return [self._trials[key] for key in keys]

    def attempt(self, configs: Sequence[Config]) -> None:
        """Try new configs, giving up early on the slow ones."""
        session = self._session
        anchor = self.trials([self._anchor] if self._anchor else [])
        batch = self._worth_timing(self.trials(configs))
        with session.exclusive():
            fastest = self._first_calls(anchor + batch)
            cutoff = _AFTER_ONE_CALL * fastest
            hopefuls = [e for e in batch if e.is_running and e.timing.call_seconds <= cutoff]
            session.race(anchor + hopefuls, Rounds(2))
            if not any(trial.is_running for trial in anchor):
                anchor = self._choose_anchor(hopefuls)
            if anchor:
                scores = {e: min(self._scores(e, anchor[0]), default=0) for e in hopefuls}
                best = min([self.best_score, *filter(None, scores.values())])
                hopefuls = [e for e in hopefuls if 0 < scores[e] <= _AFTER_TWO_ROUNDS * best]
                rounds = 1 if fastest > _LONG_SECONDS else _LATER_ROUNDS
                if hopefuls:
                    session.race(dict.fromkeys(anchor + hopefuls), Rounds(rounds))
        for trial in batch:
            self._record(trial, anchor[0] if anchor else None)

    def play_off(self, count: int, deadline: float) -> None:
        """Give the leaders more samples, since a lucky few can put a config among them."""
        leaders = self.ranked(stock=False)[:count]
        if len(leaders) < 2 or self._anchor is None:
            return
        anchor, *others = trials = self.trials([self._anchor, *leaders])
        with self._session.exclusive():
            self._session.race(trials, Rounds(0, 40, deadline))
        for trial in others:
            if anchor.is_running and (trial.timing.samples or not trial.is_running):
                self._record(trial, anchor)

    def disqualify(self, trial: Trial[Dispatch]) -> None:
        self._record(trial, None)

    def _first_calls(self, trials: Sequence[Trial[Dispatch]]) -> float:
        """Calibrate the trials, and return the fastest call's time.

        The default always runs to its end. Any other kernel is stopped once it cannot win.
        """
        fastest = float("inf")
        for trial in trials:
            is_default = trial.label.config == DEFAULT_CONFIG
            limit = None if is_default or fastest > 60 else 3 + 20 * fastest
            self._session.calibrate(trial, limit)
            if trial.is_running:
                fastest = min(fastest, trial.timing.call_seconds)
        return fastest

    def _choose_anchor(self, trials: Sequence[Trial[Dispatch]]) -> list[Trial[Dispatch]]:
        for trial in sorted((e for e in trials if e.is_running), key=lambda e: e.timing.seconds):
            self._session.verify([trial])
            if trial.is_running:
                self._anchor, self._anchor_seconds = trial.label.config, trial.timing.seconds
                return [trial]
        return []

    def _scores(self, trial: Trial[Dispatch], anchor: Trial[Dispatch] | None) -> list[float]:
        if not trial.is_running:
            return []
        if not anchor or not anchor.timing.samples:
            return [trial.timing.launch_seconds]
        if not trial.timing.samples:
            return [trial.timing.launch_seconds / anchor.timing.seconds * self._anchor_seconds]
        pairs = zip(trial.timing.samples, anchor.timing.samples, strict=False)
        return [own / beside * self._anchor_seconds for own, beside in pairs]

    def _worth_timing(self, trials: Sequence[Trial[Dispatch]]) -> list[Trial[Dispatch]]:
        seen = {s.fingerprint: c for c, s in reversed(self.by_config.items()) if s.fingerprint}
        backend, kept = backend_of(self._session.target), []
        for trial in trials:
            config, fingerprint = trial.label.config, trial.build.fingerprint
            twin = seen.setdefault(fingerprint, config) if fingerprint else config
            if twin != config:
                trial.finding, trial.explanation = Status.DUPLICATE, f"the same code as {twin.name}"
            elif not config.is_stock and (reason := backend.reason_to_prune(trial.build.facts)):
                trial.finding, trial.explanation = Status.PRUNED, reason
            else:
                kept.append(trial)
                continue
            self._record(trial, None)
        return kept

    def _record(self, trial: Trial[Dispatch], anchor: Trial[Dispatch] | None) -> None:
        config, session = trial.label.config, self._session
        scores = self._scores(trial, anchor)
        standing = self.by_config.setdefault(config, Standing(trial.status))
        standing.scores += scores
        # Only a verified config may lead, and each form's best is exported as an alternative.
        rivals = [self.score(c) for c in self.by_config if c.form == config.form and c != config]
        leads_its_form = scores and median(scores) < min(rivals, default=float("inf"))
        if leads_its_form and not (self.is_short_of_time and self.is_far_behind(config)):
            session.verify([trial])
        measurement = measurement_of(trial)
        # A tuned kernel that was stopped for being too slow could not have won anyway.
        self.had_transient_failure |= measurement.is_transient and (
            config.is_stock or not trial.build.module
        )
        standing.status, standing.fingerprint = trial.status, trial.build.fingerprint
        if trial.is_running and not measurement.samples:
            measurement = replace(measurement, samples=(trial.timing.launch_seconds,))
        session.store.add(
            session.run,
            Phase.SEARCH,
            measurement,
            trial.program,
            search=self._key,
            elapsed=session.clock() - self._started,
            scores=scores,
            score=standing.score,
            fingerprint=trial.build.fingerprint,
            anchor=self._anchor and [self._anchor.to_dict(), self._anchor_seconds],
        )

    def _restore(self) -> None:
        session = self._session
        for record in session.store.records(session.run.setting, self._operation):
            config, status = record.measurement.dispatch.config, record.measurement.status
            if record.phase != Phase.SEARCH or record.notes.get("search") != self._key:
                continue
            if record.program != text_key(self.program(config, alone=True)):
                continue  # Another release emitted other IR for this config.
            if config.is_stock and status in (Status.COMPILE_FAILED, Status.RUN_FAILED):
                continue  # A baseline is worth another try, and a real failure is in the cache.
            standing = self.by_config.setdefault(config, Standing(status))
            standing.status, standing.fingerprint = status, record.notes["fingerprint"]
            standing.scores += record.notes["scores"]
            if anchor := record.notes["anchor"]:
                self._anchor, self._anchor_seconds = Config.from_dict(anchor[0]), anchor[1]
