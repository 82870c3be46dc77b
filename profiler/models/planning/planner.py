"""Choosing a config for each part, and the one set of flags that they all build with."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from ...backends.registry import backend_of
from ...core.errors import ProfilerError
from ...core.target import Target
from ...operations.base import Operation
from ...recipes.base import check_config, recipe_of
from ...recipes.config import Config, Dispatch
from ...recipes.programs import flags_for, holds_under
from ...results.tuned_json import Timed
from ..matching.match import Match
from ..matching.sites import Fit, Site
from .configs import Configs, Offer
from .plan import Part, Plan

Flags = tuple[str, ...]


@dataclass(frozen=True)
class Planner:
    """A way to plan a model: which readings it has configs for, and what it does with the sites."""

    fit: Callable[[Match], Fit]
    plan: Callable[[Sequence[Site]], Plan]
    selects: Callable[[Site], bool] = lambda site: True

    @classmethod
    def of(cls, configs: Configs, stock_mode: str = "default") -> Self:
        return cls(configs.fit, partial(plan_for, configs=configs, stock_mode=stock_mode))


def plan_for(sites: Sequence[Site], configs: Configs, stock_mode: str = "default") -> Plan:
    """A `stock_mode` other than the default gives the flags, if the target has it."""
    parts = [Part.at(site) for site in sites]
    modes = backend_of(configs.target).stock_flags(configs.target)
    if stock_mode != "default" and stock_mode in modes:
        flags = tuple(modes[stock_mode])
    else:
        flags = _best_flags([part.operation for part in parts if part.operation], configs)
    parts = [_configured(part, configs, flags) for part in parts]
    parts = _with_shared_packing(parts, [site.weights for site in sites], configs.target)
    # Exactness comes last, since each step above may bring in an inexact config.
    parts = [
        _configured(part, configs, flags, only_exact=True) if part.breaks_exactness else part
        for part in parts
    ]
    return Plan(flags, tuple(parts), read_otherwise=configs.read_otherwise, stock_mode=stock_mode)


def _fastest(operation: Operation, offer: Offer, target: Target, flags: Flags) -> Timed | None:
    usable = [o for o in offer.options if holds_under(Dispatch(operation, o.config), target, flags)]
    return min(usable, key=lambda option: option.runtime_ms, default=None)


def _best_flags(operations: Sequence[Operation], configs: Configs) -> Flags:
    """Pick the flags with the least total time, and then the fewest ops left without a config."""
    target = configs.target
    offers = [(each, offer) for each in operations if (offer := configs.offer(each))]
    sets = [tuple(backend_of(target).target_flags(target))]
    for operation, offer in offers:
        sets += [tuple(flags_for(Dispatch(operation, o.config), target)) for o in offer.options]

    def total(flags: Flags) -> tuple[float, int]:
        runtime_ms, left_alone = 0.0, 0
        for operation, offer in offers:
            best = _fastest(operation, offer, target, flags)
            # An op that was not timed under these flags is taken to be as slow as it ever was.
            runtime_ms += best.runtime_ms if best else max(o.runtime_ms for o in offer.options)
            left_alone += not best
        return runtime_ms, left_alone

    return min(dict.fromkeys(sets), key=total)


def _configured(part: Part, configs: Configs, flags: Flags, *, only_exact: bool = False) -> Part:
    offer = part.operation and configs.offer(part.operation, only_exact=only_exact)
    if part.operation and offer:
        if best := _fastest(part.operation, offer, configs.target, flags):
            return replace(part, config=best.config, origin=offer.origin)
        return part.left_alone("none of its configs holds under the flags that suit the model")
    if only_exact:
        return part.left_alone("its configs round differently, and a step function follows it")
    lacking = "no recipe computes it on this target" if configs.guesses else "no config matches it"
    return part.left_alone(part.reason or lacking)


def _with_shared_packing(
    parts: Sequence[Part], weights: Sequence[str], target: Target
) -> list[Part]:
    """Ops that read the same weights pack them as the largest does, so that there is one copy."""
    leaders: dict[str, tuple[Operation, Config]] = {}
    for part, symbol in zip(parts, weights, strict=True):
        if not (symbol and part.operation and part.config and part.is_replaced):
            continue
        if symbol not in leaders or part.operation.flops >= leaders[symbol][0].flops:
            leaders[symbol] = part.operation, part.config

    def following(part: Part, symbol: str) -> Part:
        if not part.config or not part.operation or symbol not in leaders:
            return part
        leader, packing = leaders[symbol]
        config = recipe_of(part.config).packing_like(part.config, packing)
        if config != part.config:
            with suppress(ProfilerError):
                check_config(Dispatch(part.operation, config), target)
                origin = f"not measured: it packs as {leader.name} does"
                return replace(part, config=config, origin=origin)
        return part

    return list(map(following, parts, weights))
