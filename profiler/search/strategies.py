"""Ways to choose which configs to try. A strategy only proposes, and is told what happened."""

import random
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Protocol

from ..core.errors import unknown
from ..recipes.base import Candidate
from ..recipes.config import Config
from .guided import Guided


class Strategy(Protocol):
    def propose(self, count: int) -> list[Config]:
        """Return up to `count` configs that were neither proposed nor told before."""

    def tell(self, config: Config, seconds: float | None) -> None:
        """Record a config's time, or None if it failed. This replaces any earlier time."""


class _InOrder:
    def __init__(self, candidates: Sequence[Candidate]) -> None:
        self._untried = dict.fromkeys(candidate.config for candidate in candidates)

    def propose(self, count: int) -> list[Config]:
        chosen = list(islice(self._untried, count))
        for config in chosen:
            del self._untried[config]
        return chosen

    def tell(self, config: Config, seconds: float | None) -> None:
        self._untried.pop(config, None)


StrategyFactory = Callable[[Sequence[Candidate], Sequence[Config], int], Strategy]
"""A strategy is made from the ranked candidates, the winners of similar shapes, and a seed."""

STRATEGIES: dict[str, StrategyFactory] = {
    "default": Guided,
    "random": lambda found, _, seed: _InOrder(random.Random(seed).sample(found, len(found))),
    "exhaustive": lambda found, _hints, _seed: _InOrder(found),
}


def check_strategy(name: str) -> None:
    if name not in STRATEGIES:
        raise unknown("strategy", name, STRATEGIES)
