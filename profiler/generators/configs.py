"""The configs of an operation: all of them for a search, the most promising for a Manifest."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, islice, zip_longest
from math import log2

from ..backends.registry import backend_of
from ..core.errors import ProfilerError
from ..core.target import Target
from ..operations.base import Operation
from ..recipes.base import SLICES, Candidate, recipe_of, recipes_for
from ..recipes.config import Config, Dispatch
from ..recipes.stock import stock_configs

# The cost model is not sure enough to drop a form whose best is within this of the best of all.
_CLOSE_ENOUGH = 1.3


def candidates(operation: Operation, target: Target, slices: Sequence[int] = ()) -> list[Candidate]:
    """List every config but the stock ones, the most promising first."""
    backend_of(target).check_elements(operation.name, (e.element for e in operation.inputs))
    found: dict[Config, Candidate] = {}
    for recipe in recipes_for(operation, target):
        counts = operation.slice_counts(slices)
        if counts is None:
            counts = [1, *recipe.worthwhile_slices(operation, target)]
        for count in counts:
            if count == 1 or SLICES in recipe.knobs:
                found |= {each.config: each for each in recipe.space(operation, target, count)}
    return sorted(found.values(), key=lambda candidate: candidate.cost)


def promising(
    operation: Operation, target: Target, slices: Sequence[int] = (), limit: int | None = None
) -> list[Dispatch]:
    """List the stock modes and `limit` more configs.

    The model is least sure between recipes, so each form's best comes first, and then its best for
    each number of slices. Then those that it thinks competitive take turns.
    """
    forms: dict[tuple[str, str, int], list[Candidate]] = defaultdict(list)
    for candidate in candidates(operation, target, slices):
        forms[(*candidate.config.form, candidate.config.slices)].append(candidate)
    ranked = [_varied(form) for form in forms.values()]
    close = [form for form in ranked if form[0].cost <= _CLOSE_ENOUGH * ranked[0][0].cost]
    turns = (candidate for turn in zip_longest(*close) for candidate in turn if candidate)
    bests = [form[0] for form in ranked]
    leaders = [next(b for b in bests if b.config.form == each.config.form) for each in bests]
    order = dict.fromkeys(chain(leaders, bests, turns, *ranked))
    kept = islice(order, limit or max(backend_of(target).default_max_configs, len(forms)))
    configs = [*stock_configs(target), *(candidate.config for candidate in kept)]
    return [Dispatch(operation, config) for config in configs]


def _varied(ranked: list[Candidate]) -> list[Candidate]:
    """Put off configs that differ from a better one only in minor knobs."""
    minor = {knob.name: 0 for knob in recipe_of(ranked[0].config).knobs if knob.is_minor}
    firsts: dict[Config, Candidate] = {}
    for candidate in ranked:
        firsts.setdefault(candidate.config.but(**minor), candidate)
    return list(dict.fromkeys([*firsts.values(), *ranked]))


@lru_cache(256)
def ranked_candidates(operation: Operation, target: Target) -> list[Candidate]:
    """List the candidates of an operation in a model. It has none if the device lacks its types."""
    try:
        return candidates(operation, target)
    except ProfilerError:
        return []


def nearest_config(operation: Operation, target: Target, config: Config) -> Config | None:
    """Find this operation's config that is nearest to one made for another shape or target. The
    cost model decides how the work is shared out."""

    def apart(other: Config) -> float:
        own, theirs = dict(config.knobs), dict(other.knobs)
        pairs = [(own.get(k, 0), theirs.get(k, 0)) for k in {*own, *theirs} - {"gb", "gm", "gn"}]
        return sum(
            min(1, abs(log2((a + 1) / (b + 1))))
            if isinstance(a, int) and isinstance(b, int)
            else a != b
            for a, b in pairs
        )

    alike = [c.config for c in ranked_candidates(operation, target) if c.config.form == config.form]
    return config if config.is_stock else min(alike, key=apart, default=None)


def first_guesses(operation: Operation, target: Target, count: int) -> list[Config]:
    """List the cost model's best, from each of the recipes that it thinks competitive in turn."""
    found, recipes = ranked_candidates(operation, target), defaultdict(list)
    for candidate in found:
        if candidate.cost <= _CLOSE_ENOUGH * found[0].cost:
            recipes[candidate.config.recipe].append(candidate)
    turns = zip_longest(*map(_varied, recipes.values()))
    return [each.config for turn in turns for each in turn if each][:count]
