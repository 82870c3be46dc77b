"""The default strategy: the cost model's ranking, corrected by what neighbours measured.

A Gaussian process learns the model's error in log time. Configs are close when few knobs differ,
so a good result draws the search to its neighbours and a bad one steers it away from them.
"""

from collections.abc import Sequence
from math import log, log2

import numpy as np

from ..core.arrays import Array
from ..recipes.base import Candidate
from ..recipes.config import Config

# Deviations of the model's error, in log time: shared by a recipe, by neighbours, by a knob value.
_RECIPE, _NEIGHBOURS, _KNOB = 0.15, 0.06, 0.015
_NOISE = 0.012
_LARGEST_ERROR = 0.35
"""One very slow config says little about its neighbours, so errors are clipped to this."""
_OPTIMISM = 1.3
"""This many standard deviations come off a prediction, which favours unexplored configs."""
_JITTER = 0.003
_MAX_OBSERVATIONS = 300


class Guided:
    def __init__(self, candidates: Sequence[Candidate], hints: Sequence[Config], seed: int) -> None:
        self._configs = [candidate.config for candidate in candidates]
        self._index = {config: index for index, config in enumerate(self._configs)}
        self._knobs = sorted({knob for config in self._configs for knob, _ in config.knobs})
        self._codes: dict[str, int] = {}
        self._points = np.array([self._point(config) for config in self._configs])
        jitter = np.random.default_rng(abs(seed)).normal(0, _JITTER, len(candidates))
        self._prior = np.log([candidate.cost for candidate in candidates]) + jitter
        self._untried = np.ones(len(candidates), bool)
        self._observed: dict[int, float | None] = {}
        self._columns: dict[int, Array] = {}
        # Exports list each recipe's best, for users that cannot take the winner's form.
        firsts = {config.recipe: self._index[config] for config in reversed(self._configs)}
        self._recipe_firsts = sorted(firsts.values())
        self._openers = []
        if candidates:
            self._openers = [0, *(int(self._covariance(self._point(h)).argmax()) for h in hints)]

    def tell(self, config: Config, seconds: float | None) -> None:
        if config in self._index:
            self._untried[self._index[config]] = False
            self._observed[self._index[config]] = log(seconds) if seconds else None

    def propose(self, count: int) -> list[Config]:
        if not self._untried.any():
            return []
        mean, basis = self._posterior()
        required = self._openers + (self._recipe_firsts if self._observed else [])
        chosen: list[int] = []
        while len(chosen) < count and self._untried.any():
            variance = np.maximum(self._column(0)[0] - (basis**2).sum(0), 0)
            outlook = np.where(self._untried, mean - _OPTIMISM * np.sqrt(variance), np.inf)
            index = next((i for i in required if self._untried[i]), int(outlook.argmin()))
            self._untried[index] = False
            chosen.append(index)
            # Treat it as measured, so that the rest of the batch looks elsewhere.
            row = self._column(index) - basis[:, index] @ basis
            basis = np.vstack([basis, row / np.sqrt(variance[index] + _NOISE**2)])
        return [self._configs[index] for index in chosen]

    def _posterior(self) -> tuple[Array, Array]:
        """Return the predicted log times, and rows whose squares sum to the explained variance."""
        seen = list(self._observed.items())[-_MAX_OBSERVATIONS:]
        errors = np.array([np.nan if y is None else y - self._prior[i] for i, y in seen])
        if np.isnan(errors).all():
            return self._prior, np.zeros((0, len(self._prior)))
        errors = np.nan_to_num(errors - np.nanmedian(errors), nan=_LARGEST_ERROR)
        errors = errors.clip(-2 * _LARGEST_ERROR, _LARGEST_ERROR)
        indices = [index for index, _ in seen]
        cross = np.array([self._column(index) for index in indices])
        noise = np.diag(_NOISE**2 + (errors / 4) ** 2)
        inverse = np.linalg.inv(np.linalg.cholesky(cross[:, indices] + noise))
        basis = inverse @ cross
        return self._prior + (inverse @ errors) @ basis, basis

    def _point(self, config: Config) -> list[float]:
        """Place the recipe and each knob on a scale where 1 or more apart means unrelated."""

        def place(value: int | str) -> float:
            if isinstance(value, str):
                return -2.0 * self._codes.setdefault(value, len(self._codes) + 2)
            return log2(value) / 2 if value else -2.0

        values = dict(config.knobs)
        return [place(config.recipe), *(place(values.get(knob, 0)) for knob in self._knobs)]

    def _column(self, index: int) -> Array:
        if index not in self._columns:
            self._columns[index] = self._covariance(self._points[index])
        return self._columns[index]

    def _covariance(self, point: Sequence[float]) -> Array:
        apart = np.minimum(abs(self._points - point), 1)
        same_recipe, knobs = 1 - apart[:, 0], apart[:, 1:]
        neighbourly = _NEIGHBOURS**2 * np.exp(-0.4 * knobs.sum(1))
        column: Array = same_recipe * (_RECIPE**2 + neighbourly + _KNOB**2 * (1 - knobs).sum(1))
        return column
