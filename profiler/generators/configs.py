"""The configs of an operation: all of them for a search, the most promising for a Manifest."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest

from ..backends.base import Candidate
from ..backends.registry import backend_of
from ..core.config import Config, Dispatch
from ..core.operation import Operation
from ..core.target import Target

DEFAULT_SLICES = (2, 4, 16)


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
    """The stock modes and `limit` more configs, taken in turn from each recipe and slice count."""
    backend = backend_of(target)
    families: dict[tuple[str, str, int], list[Config]] = defaultdict(list)
    for candidate in candidates(operation, target, slices):
        config = candidate.config
        if config.slices == 1 or operation.kind == "matmul_splitk":
            form = config.word("pack") if config.recipe == "packed" else config.word("pipeline")
            families[config.recipe, form, config.slices].append(config)
    turns = zip_longest(*map(_varied, families.values()))
    chosen = [config for turn in turns for config in turn if config]
    kept = chosen[: limit or max(backend.default_max_configs, len(families))]
    return [Dispatch(operation, config) for config in backend.stock_configs(operation) + kept]


def _varied(ranked: list[Config]) -> list[Config]:
    """Put off configs that differ from a better one only in unrolling or prefetching."""
    firsts: dict[Config, Config] = {}
    for config in ranked:
        firsts.setdefault(config.but(kr=0, prefetch=0), config)
    return list(dict.fromkeys([*firsts.values(), *ranked]))
