"""The configs of an operation: all of them for a search, the most promising for a Manifest."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, islice, zip_longest

from ..backends.registry import backend_of
from ..core.target import Target
from ..operations.base import Operation
from ..recipes.base import SLICES, Candidate, recipe_of, recipes_for
from ..recipes.config import Config, Dispatch
from ..recipes.stock import stock_configs

# The cost model is not sure enough to drop a form whose best is within this of the best of all.
_CLOSE_ENOUGH = 1.3


def candidates(operation: Operation, target: Target, slices: Sequence[int] = ()) -> list[Candidate]:
    """Every config but the stock ones, the most promising first."""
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
    """The stock modes and `limit` more configs.

    The model is least sure between recipes, so each form's best comes first. Then the forms that
    it thinks competitive take turns.
    """
    forms: dict[tuple[str, str, int], list[Candidate]] = defaultdict(list)
    for candidate in candidates(operation, target, slices):
        forms[(*candidate.config.form, candidate.config.slices)].append(candidate)
    ranked = [_varied(form) for form in forms.values()]
    close = [form for form in ranked if form[0].cost <= _CLOSE_ENOUGH * ranked[0][0].cost]
    turns = (candidate for turn in zip_longest(*close) for candidate in turn if candidate)
    order = dict.fromkeys(chain((form[0] for form in ranked), turns, *ranked))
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
