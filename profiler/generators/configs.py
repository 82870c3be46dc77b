"""The configs of an operation: all of them for a search, the most promising for a Manifest."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, islice, zip_longest

from ..backends.base import Candidate
from ..backends.registry import backend_of
from ..core.config import Config, Dispatch
from ..core.operation import Operation
from ..core.target import Target

DEFAULT_SLICES = (2, 4, 16)
_CONTENDER = 1.3


def candidates(operation: Operation, target: Target, slices: Sequence[int] = ()) -> list[Candidate]:
    """Every config but the stock ones, the most promising first."""
    backend = backend_of(target)
    if operation.kind == "matmul_splitk":
        counts = [count for count in slices or DEFAULT_SLICES if count <= operation.k]
    else:
        counts = [1, *backend.worthwhile_slices(operation, target)]
    found = {
        candidate.config: candidate
        for count in counts
        for candidate in backend.space(operation, target, count)
    }
    return sorted(found.values(), key=lambda candidate: candidate.cost)


def promising(
    operation: Operation, target: Target, slices: Sequence[int] = (), limit: int | None = None
) -> list[Dispatch]:
    """The stock modes and `limit` more configs.

    The model is least sure between recipes, so each form's best comes first. Then the forms that
    it thinks competitive take turns.
    """
    backend = backend_of(target)
    forms: dict[tuple[str, str, int], list[Candidate]] = defaultdict(list)
    for candidate in candidates(operation, target, slices):
        forms[(*candidate.config.form, candidate.config.slices)].append(candidate)
    ranked = [_varied(form, backend.minor_knobs) for form in forms.values()]
    contenders = [form for form in ranked if form[0].cost <= _CONTENDER * ranked[0][0].cost]
    turns = (candidate for turn in zip_longest(*contenders) for candidate in turn if candidate)
    order = dict.fromkeys(chain((form[0] for form in ranked), turns, *ranked))
    kept = islice(order, limit or max(backend.default_max_configs, len(forms)))
    configs = [*backend.stock_configs(target), *(candidate.config for candidate in kept)]
    return [Dispatch(operation, config) for config in configs]


def _varied(ranked: list[Candidate], minor_knobs: Sequence[str]) -> list[Candidate]:
    """Put off configs that differ from a better one only in minor knobs."""
    firsts: dict[Config, Candidate] = {}
    for candidate in ranked:
        firsts.setdefault(candidate.config.but(**dict.fromkeys(minor_knobs, 0)), candidate)
    return list(dict.fromkeys([*firsts.values(), *ranked]))
