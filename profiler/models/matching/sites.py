"""The match stage: finding the places in a model that a config can be applied to."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum

from ...core.errors import ProfilerError
from ...core.sizes import may_be_zero, variables_of, with_values
from ..graph.expressions import UnreadableError
from ..graph.graph import Graph
from ..graph.ir import Op, Value, node_names, producer, users_of
from ..graph.whole_ops import is_kept_whole
from .match import Match
from .matchers import READINGS
from .merging import merged
from .products import Family, family_of
from .step_functions import before_step_functions

FUSED_KINDS = ("chain",)
"""The ops of these can also be read apart, which may be faster."""

_SLOW_OPS = {
    **dict.fromkeys(("scf.for", "scf.while"), "each trip of a loop is submitted on its own"),
    "iree_linalg_ext.sort": "IREE sorts in quadratic time",
}
"""These can take most of a model's time, so they are listed although no recipe is for them."""


class Fit(IntEnum):
    """How well the configs at hand suit a match."""

    NONE = 0
    BORROWED = 1
    OWN = 2


@dataclass(frozen=True)
class Site:
    """An op of the model, with the match that was chosen for it."""

    family: Family | None
    name: str
    """The operation's name, or a description of an op that no matcher can read."""
    nodes: tuple[str, ...]
    """The names that the source model gives the op."""
    match: Match | None = None
    """None if no reading of the op has a config."""
    reading: str = ""
    reason: str = ""
    """Why no matcher can read the op."""
    kind: str = ""
    weights: str = ""
    """The global that the first constant operand comes from."""
    start: int = 0
    """The place among the graph's ops of the op that it begins at."""


def find_sites(graph: Graph, fit: Callable[[Match], Fit] = lambda _: Fit.OWN) -> list[Site]:
    """Return the sites in program order. No op is part of two."""
    sites: list[Site] = []
    taken: set[Op] = set()
    results: set[Value] = set()
    stepped = before_step_functions(graph)
    for op in graph.ops:
        if op in taken or not len(op.results) or graph.is_constant(op.results[0]):
            continue
        site = _site_at(graph, op, taken, results, fit)
        if site and (match := site.match):
            taken |= match.ops
            results.update([match.result, *match.further_results])
            is_stepped = any(value in stepped for each in match.ops for value in each.results)
            site = replace(site, match=replace(match, feeds_step_function=is_stepped))
        if site:
            sites.append(replace(site, start=graph.places[op]))
    return _with_merged(graph, sites, fit)


def _with_merged(graph: Graph, sites: list[Site], fit: Callable[[Match], Fit]) -> list[Site]:
    """Let products take in the sites that only feed them, where their configs suit as well."""
    matches = {place: site.match for place, site in enumerate(sites) if site.match}
    kept = merged(graph, matches, lambda new, old: fit(new) >= fit(old))
    return [
        replace(site, name=kept[place].operation.name, match=kept[place]) if site.match else site
        for place, site in enumerate(sites)
        if place in kept or not site.match
    ]


def _require_nothing_to_do_at_zero(graph: Graph, match: Match) -> None:
    results = [
        graph.count(each) or 0 for each in (match.result, *match.further_results) if users_of(each)
    ]
    sizes = (size for view in match.operands for size in graph.shape(view.base) or ())
    for variable in filter(may_be_zero, variables_of([*results, *sizes])):
        if any(with_values(count, {variable: 0}) != 0 for count in results):
            raise UnreadableError("it has a result even if a size that depends on values is 0")


def _site_at(
    graph: Graph,
    op: Op,
    taken: Container[Op],
    results: Container[Value],
    fit: Callable[[Match], Fit],
) -> Site | None:
    """Take the cheapest of the readings that fit best. If none fits, the plainest reading names
    the site. A product, or an operation that was kept whole, is listed even if
    nothing can read it."""
    readings = [each for each in READINGS if each.starts_at(graph, op)]
    family = family_of(graph, op)
    if not readings and not family and op.name not in _SLOW_OPS:
        return None
    nodes = tuple(node_names(op.location))
    if op.name in _SLOW_OPS:
        return Site(None, " ".join([op.name, *nodes[:1]]), nodes, reason=_SLOW_OPS[op.name])

    def without_fused_operands(matches: Iterator[Match]) -> Iterator[Match]:
        for match in matches:
            bases = [view.base for view in match.operands]
            _require_nothing_to_do_at_zero(graph, match)
            if all(producer(base) not in taken or base in results for base in bases):
                yield match

    def site_of(match: Match) -> Site:
        operation = match.operation
        pairs = zip(operation.inputs, match.operands, strict=False)
        weights = next((graph.global_of(view) for own, view in pairs if own.is_constant), "")
        return Site(family, operation.name, nodes, kind=operation.kind, weights=weights)

    site, best_fit, reason = None, Fit.NONE, ""
    for reading in readings:
        try:
            for match in without_fused_operands(reading.matches(graph, op, taken)):
                if (own_fit := fit(match)) > best_fit:
                    site = replace(site_of(match), match=match, reading=reading.name)
                    best_fit = own_fit
                elif not site and reading is readings[-1]:
                    site = site_of(match)
                if best_fit == Fit.OWN:
                    return site
        except (UnreadableError, ProfilerError) as error:
            reason = str(error).rstrip(".")
    if site or not (family or is_kept_whole(op)):
        return site
    types = " and ".join(str(value.type).removeprefix("tensor") for value in list(op.operands)[:2])
    return Site(
        family, f"{op.name} of {types}", nodes, reason=reason or "there is no recipe for it"
    )
