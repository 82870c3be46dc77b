"""Trying configs of one operation, and keeping their standings.

The machine's speed drifts, so a config's score is not its own time. It is its ratio to an anchor,
a fast kernel that runs in every round, times what the anchor took when it was chosen.
"""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

from ..backends.registry import backend_of, program_for
from ..core.config import Config, Dispatch
from ..core.measurement import Status
from ..core.operation import Operation
from ..core.program import Program
from .entrant import Entrant
from .laboratory import Laboratory
from .store import Phase, text_key

# How much slower than the best a config may be and still get more samples.
_AFTER_ONE_CALL, _AFTER_TWO_ROUNDS = 1.5, 1.07
_LATER_ROUNDS = 3
# A kernel this slow is measured by few samples, and interruptions hardly show in them.
_LONG_SECONDS = 0.1


@dataclass
class Standing:
    status: Status
    scores: list[float] = field(default_factory=list)
    fingerprint: str = ""

    @property
    def score(self) -> float | None:
        return median(self.scores) if self.scores and not self.status.failed else None


class Trials:
    def __init__(
        self, laboratory: Laboratory, operation: Operation, search_key: str, started: float
    ) -> None:
        self._started = started
        self._laboratory, self._operation, self._key = laboratory, operation, search_key
        self.standings: dict[Config, Standing] = {}
        self._anchor: Config | None = None
        self._anchor_seconds = 0.0
        self._entrants: dict[tuple[Config, bool], Entrant] = {}
        self._restore()

    def program(self, config: Config, *, alone: bool) -> Program:
        dispatch = Dispatch(self._operation, config)
        return program_for(dispatch, self._laboratory.target, "main" if alone else None)

    def ranked(self, *, stock: bool) -> list[Config]:
        scores = {
            config: standing.score
            for config, standing in self.standings.items()
            if standing.score and config.is_stock == stock and standing.status != Status.DUPLICATE
        }
        return sorted(scores, key=lambda config: scores[config])

    def score(self, config: Config) -> float:
        return self.standings[config].score or float("inf")

    def score_of_code(self, config: Config) -> float | None:
        """The config's score, or that of the config whose machine code it repeats."""
        own = self.standings[config]
        if own.status != Status.DUPLICATE:
            return own.score
        twins = (s.score for s in self.standings.values() if s.fingerprint == own.fingerprint)
        return next(filter(None, twins), None)

    @property
    def best_score(self) -> float:
        return min(map(self.score, self.standings), default=float("inf"))

    def entrants(self, configs: Iterable[Config], *, alone: bool = False) -> list[Entrant]:
        """With no samples. Stock modes have flags of their own, so they are always built alone."""
        keys = [(config, alone or config.is_stock) for config in dict.fromkeys(configs)]
        for apart in (True, False):
            missing = [key[0] for key in keys if key not in self._entrants and key[1] == apart]
            programs = {Dispatch(self._operation, c): self.program(c, alone=apart) for c in missing}
            for entrant in self._laboratory.enter(programs, alone=apart):
                self._entrants[entrant.dispatch.config, apart] = entrant
        for key in keys:
            self._entrants[key] = self._entrants[key].afresh()
        return [self._entrants[key] for key in keys]

    def attempt(self, configs: Sequence[Config]) -> None:
        """Try new configs, giving up early on the slow ones."""
        laboratory = self._laboratory
        anchor = self.entrants([self._anchor] if self._anchor else [])
        batch = self._worth_timing(self.entrants(configs))
        with laboratory.quiet():
            fastest = self._first_calls(anchor + batch)
            cutoff = _AFTER_ONE_CALL * fastest
            hopefuls = [e for e in batch if e.is_running and e.lane.call_seconds <= cutoff]
            laboratory.race(anchor + hopefuls, 2)
            if not any(entrant.is_running for entrant in anchor):
                anchor = self._choose_anchor(hopefuls)
            if anchor:
                scores = {e: min(self._scores(e, anchor[0]), default=0) for e in hopefuls}
                best = min([self.best_score, *filter(None, scores.values())])
                hopefuls = [e for e in hopefuls if 0 < scores[e] <= _AFTER_TWO_ROUNDS * best]
                rounds = 1 if fastest > _LONG_SECONDS else _LATER_ROUNDS
                laboratory.race(list(dict.fromkeys(anchor + hopefuls)), rounds if hopefuls else 0)
        for entrant in batch:
            self._record(entrant, anchor[0] if anchor else None)

    def play_off(self, count: int, deadline: float) -> None:
        """Give the leaders more samples, since a lucky few can put a config among them."""
        leaders = self.ranked(stock=False)[:count]
        if len(leaders) < 2 or self._anchor is None:
            return
        anchor, *others = entrants = self.entrants([self._anchor, *leaders])
        with self._laboratory.quiet():
            self._laboratory.race(entrants, 0, max_rounds=40, deadline=deadline)
        for entrant in others:
            if anchor.is_running and (entrant.lane.samples or not entrant.is_running):
                self._record(entrant, anchor)

    def disqualify(self, entrant: Entrant) -> None:
        self._record(entrant, None)

    def _first_calls(self, entrants: Sequence[Entrant]) -> float:
        """Calibrate. The default must be timed; any other kernel is stopped when it is hopeless."""
        fastest = float("inf")
        for entrant in entrants:
            is_default = entrant.dispatch.config.word("mode") == "default"
            limit = None if is_default or fastest > 60 else 3 + 20 * fastest
            if entrant.is_running:
                self._laboratory.calibrate(entrant.lane, limit)
            if entrant.is_running:
                fastest = min(fastest, entrant.lane.call_seconds)
        return fastest

    def _choose_anchor(self, entrants: Sequence[Entrant]) -> list[Entrant]:
        for entrant in sorted((e for e in entrants if e.is_running), key=lambda e: e.lane.seconds):
            entrant.verify(self._laboratory.runner)
            if entrant.is_running:
                self._anchor, self._anchor_seconds = entrant.dispatch.config, entrant.lane.seconds
                return [entrant]
        return []

    def _scores(self, entrant: Entrant, anchor: Entrant | None) -> list[float]:
        if not entrant.is_running:
            return []
        if not anchor or not anchor.lane.samples:
            return [entrant.lane.launch_seconds]
        if not entrant.lane.samples:
            return [entrant.lane.launch_seconds / anchor.lane.seconds * self._anchor_seconds]
        pairs = zip(entrant.lane.samples, anchor.lane.samples, strict=False)
        return [own / beside * self._anchor_seconds for own, beside in pairs]

    def _worth_timing(self, entrants: Sequence[Entrant]) -> list[Entrant]:
        seen = {s.fingerprint: c for c, s in reversed(self.standings.items()) if s.fingerprint}
        backend, kept = backend_of(self._laboratory.target), []
        for entrant in entrants:
            config, fingerprint = entrant.dispatch.config, entrant.build.fingerprint
            twin = seen.setdefault(fingerprint, config) if fingerprint else config
            if twin != config:
                entrant.verdict, entrant.reason = Status.DUPLICATE, f"the same code as {twin.name}"
            elif not config.is_stock and (reason := backend.reason_to_prune(entrant.build.facts)):
                entrant.verdict, entrant.reason = Status.PRUNED, reason
            else:
                kept.append(entrant)
                continue
            self._record(entrant, None)
        return kept

    def _record(self, entrant: Entrant, anchor: Entrant | None) -> None:
        config, laboratory = entrant.dispatch.config, self._laboratory
        scores = self._scores(entrant, anchor)
        # Only a verified config may lead, and each form's best is exported as an alternative.
        rivals = [self.score(c) for c in self.standings if c.form == config.form and c != config]
        if scores and median(scores) < min(rivals, default=float("inf")):
            entrant.verify(laboratory.runner)
        measurement = entrant.measurement()
        standing = self.standings.setdefault(config, Standing(entrant.status))
        standing.status, standing.fingerprint = entrant.status, entrant.build.fingerprint
        standing.scores += scores
        if entrant.is_running and not measurement.samples:
            measurement = replace(measurement, samples=(entrant.lane.launch_seconds,))
        laboratory.store.add(
            laboratory.run,
            Phase.SEARCH,
            measurement,
            entrant.program,
            search=self._key,
            elapsed=time.monotonic() - self._started,
            scores=scores,
            score=standing.score,
            fingerprint=entrant.build.fingerprint,
            anchor=self._anchor and [self._anchor.to_dict(), self._anchor_seconds],
        )

    def _restore(self) -> None:
        laboratory = self._laboratory
        for record in laboratory.store.records(laboratory.run.setting, self._operation):
            config, status = record.measurement.dispatch.config, record.measurement.status
            if record.phase != Phase.SEARCH or record.notes.get("search") != self._key:
                continue
            if record.program != text_key(self.program(config, alone=True)):
                continue  # Another release emitted other IR for this config.
            standing = self.standings.setdefault(config, Standing(status))
            standing.status, standing.fingerprint = status, record.notes["fingerprint"]
            standing.scores += record.notes["scores"]
            if anchor := record.notes["anchor"]:
                self._anchor, self._anchor_seconds = Config.from_dict(anchor[0]), anchor[1]
