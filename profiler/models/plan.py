"""Choosing a config for each op, and the one set of flags that they all build with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..backends.registry import backend_of
from ..core.target import Target
from ..operations.base import Operation
from ..recipes.config import Config, Dispatch
from ..recipes.programs import flags_for, holds_under
from ..results.tuned_json import Entry, Timed
from .matching.sites import Match, Site

Flags = tuple[str, ...]


@dataclass(frozen=True)
class Choice:
    """What is done to a site."""

    site: Site
    match: Match | None = None
    config: Config | None = None
    reason: str = ""
    """Why it is left alone."""

    @property
    def name(self) -> str:
        match = self.match or next(iter(self.site.matches), None)
        return match.operation.name if match else self.site.description


@dataclass(frozen=True)
class Plan:
    flags: Flags
    choices: list[Choice]


def best_plan(
    sites: Sequence[Site], entries: Sequence[Entry], target: Target, unmatched: str
) -> Plan:
    """`unmatched` is the reason to give for an op that has no entry."""
    by_shape: dict[Operation, list[Entry]] = {}
    for entry in entries:
        by_shape.setdefault(entry.operation.plain(), []).append(entry)
    matches = [_match(site, by_shape) for site in sites]
    backend = backend_of(target)
    sets = [tuple(backend.target_flags(target))]
    for match, options in filter(None, matches):
        sets.extend(tuple(flags_for(Dispatch(match.operation, o.config), target)) for o in options)

    def under(flags: Flags, match: Match, options: list[Timed]) -> Timed | None:
        dispatches = ((option, Dispatch(match.operation, option.config)) for option in options)
        usable = [option for option, d in dispatches if holds_under(d, target, flags)]
        return min(usable, key=lambda option: option.runtime_ms, default=None)

    def total(flags: Flags) -> tuple[float, int]:
        """The time, then the number of ops that are left without a config."""
        found = [(under(flags, *match), match[1]) for match in filter(None, matches)]
        # An op that was not timed under these flags is taken to be as slow as it ever was.
        timed = [best or max(options, key=lambda o: o.runtime_ms) for best, options in found]
        return sum(each.runtime_ms for each in timed), sum(not best for best, _ in found)

    flags, choices = min(dict.fromkeys(sets), key=total), []
    for site, found in zip(sites, matches, strict=True):
        if not found:
            choices.append(Choice(site, reason=site.reason or unmatched))
        elif best := under(flags, *found):
            choices.append(Choice(site, found[0], best.config))
        else:
            reason = "none of its configs holds under the flags that suit the model"
            choices.append(Choice(site, found[0], reason=reason))
    return Plan(flags, choices)


def _match(
    site: Site, by_shape: Mapping[Operation, Sequence[Entry]]
) -> tuple[Match, list[Timed]] | None:
    """The options of the entries that are most like the op. A split-k entry is a matmul's too."""

    def constants(operation: Operation) -> list[bool]:
        return [each.is_constant for each in operation.inputs]

    for match in site.matches:
        own = match.operation
        likeness = {
            entry: (
                constants(entry.operation) == constants(own),
                entry.operation.epilogue == own.epilogue,
            )
            for entry in by_shape.get(own.plain(), ())
        }
        best = max(likeness.values(), default=None)
        options = [o for entry, like in likeness.items() if like == best for o in entry.options]
        if options:
            return match, options
    return None
