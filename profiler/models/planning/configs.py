"""The configs that a plan can choose from: measured, borrowed from a near shape, or guessed."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from math import inf

from ...core.sizes import FOUND, variables_of
from ...core.target import Target
from ...generators.configs import nearest_config, ranked_candidates
from ...operations.base import Operation
from ...recipes.base import recipe_of
from ...results.tuned_json import Entry, Timed
from ..matching.match import Match
from ..matching.sites import FUSED_KINDS, Fit
from .plan import is_exact

# A config is borrowed from a shape up to this far away, in doublings of its sizes.
_FURTHEST_BORROWED = 5.0


@dataclass(frozen=True)
class Offer:
    options: Sequence[Timed]
    origin: str = ""
    """`origin` says where the options are from, if they were not measured on this operation and
    target."""
    fit: Fit = Fit.OWN


class Configs:
    """Offers an operation the configs of its own entry. If it has none, it `borrows` those of the
    nearest shape, or `guesses` by the cost model."""

    def __init__(
        self,
        target: Target,
        entries: Sequence[Entry] = (),
        *,
        borrows: bool = False,
        guesses: bool = False,
        measured_on: Target | None = None,
        memory_bytes: float = inf,
        only_exact: bool = False,
        read_otherwise: frozenset[str] = frozenset(),
    ) -> None:
        """An operation that cannot be verified within `memory_bytes` gets no config."""
        self.target, self.guesses, self._borrows = target, guesses, borrows
        self.read_otherwise = read_otherwise
        self._elsewhere = measured_on if measured_on != target else None
        self._memory_bytes, self._only_exact = memory_bytes, only_exact
        self._by_shape: dict[Operation, list[Entry]] = defaultdict(list)
        for entry in entries:
            self._by_shape[entry.operation.as_in_models()].append(entry)
        self._offer = cache(self._offer_for)

    def offer(self, operation: Operation, *, only_exact: bool = False) -> Offer | None:
        only_exact = only_exact or self._only_exact or operation.name in self.read_otherwise
        return self._offer(operation.canonical(), only_exact)

    def fit(self, match: Match) -> Fit:
        is_apart = (
            match.operation.kind in FUSED_KINDS and match.operation.name in self.read_otherwise
        )
        # The top of a size that depends on values is only a limit, which no call has to reach.
        variables = variables_of(size for _, size in match.operation.ranges)
        is_open = any(each.name.startswith(FOUND) for each in variables)
        if is_apart or (not is_open and match.operation.verification_bytes > self._memory_bytes):
            return Fit.NONE
        offer = self.offer(match.operation)
        return offer.fit if offer else Fit.NONE

    def _offer_for(self, operation: Operation, only_exact: bool) -> Offer | None:
        def allowed(options: Iterable[Timed]) -> list[Timed]:
            return [each for each in options if not only_exact or is_exact(operation, each.config)]

        def adapted(options: Iterable[Timed]) -> list[Timed]:
            configs = ((o, nearest_config(operation, self.target, o.config)) for o in options)
            return allowed(Timed(config, option.runtime_ms) for option, config in configs if config)

        own = _most_like(operation, self._by_shape.get(operation.as_in_models(), ()))
        if self._elsewhere and (options := adapted(own)):
            return Offer(options, f"measured on {self._elsewhere}, and not on this target")
        if not self._elsewhere and (options := allowed(own)):
            return Offer(options)
        alike = [shape for shape in self._by_shape if shape.family == operation.family]
        if self._borrows and alike:
            shape = min(alike, key=lambda shape: shape.distance_to(operation))
            theirs = _most_like(operation, self._by_shape[shape])
            options = adapted(each for each in theirs if not each.config.is_stock)
            if options and shape.distance_to(operation) <= _FURTHEST_BORROWED:
                return Offer(options, f"from the nearest shape, {shape.name}", Fit.BORROWED)
        found = ranked_candidates(operation, self.target) if self.guesses else []
        found = [c for c in found if recipe_of(c.config).is_worth_guessing(operation, self.target)]
        options = allowed(Timed(each.config, 1.0) for each in found)[:1]
        return Offer(options, "the cost model's, not measured") if options else None


def _most_like(operation: Operation, entries: Sequence[Entry]) -> list[Timed]:
    """Return the options of the entries that best match its constant operands and epilogue."""

    def constants(each: Operation) -> list[bool]:
        return [operand.is_constant for operand in each.inputs]

    def likeness(entry: Entry) -> tuple[bool, bool]:
        other = entry.operation
        return constants(other) == constants(operation), other.epilogue == operation.epilogue

    best = max(map(likeness, entries), default=None)
    return [option for entry in entries if likeness(entry) == best for option in entry.options]
