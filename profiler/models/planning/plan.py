"""A plan: what is done to each part of a model, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from ...operations.base import Operation
from ...recipes.base import recipe_of
from ...recipes.config import Config, Dispatch
from ..matching.match import Match
from ..matching.sites import Site
from .precision import PrecisionPlan


@dataclass(frozen=True)
class Part:
    name: str
    """`name` is the operation's name, or a description of an op that no matcher can read."""
    nodes: tuple[str, ...] = ()
    """The source model gives its op these names."""
    operation: Operation | None = None
    reading: str = ""
    precision: str = ""
    """The operation takes its first operand in this element type."""
    must_be_exact: bool = False
    """`must_be_exact` is set if a step function follows, which a different rounding could flip."""
    config: Config | None = None
    origin: str = ""
    """`origin` says where a config is from that was not measured on this operation and target."""
    reason: str = ""
    """`reason` says why the part is left to IREE, if it has no config."""
    unchecked: str = ""
    """`unchecked` says why its replacement could not be checked on its own."""
    start: int = 0
    """`start` tells which parts of two plans for one model begin at the same op."""

    @classmethod
    def at(cls, site: Site) -> Self:
        """Describe a site, with no config yet."""
        if not site.match:
            return cls(site.name, site.nodes, reason=site.reason, start=site.start)
        operation, must_be_exact = site.match.operation, site.match.feeds_step_function
        precision = operation.inputs[0].element
        return cls(
            site.name,
            site.nodes,
            operation,
            site.reading,
            precision,
            must_be_exact,
            start=site.start,
        )

    def left_alone(self, reason: str) -> Self:
        return replace(self, config=None, origin="", reason=reason)

    @property
    def is_replaced(self) -> bool:
        return self.config is not None and not self.config.is_stock

    @property
    def breaks_exactness(self) -> bool:
        if not (self.must_be_exact and self.operation and self.config):
            return False
        return not is_exact(self.operation, self.config)


@dataclass(frozen=True)
class Plan:
    """There is a part for each site of the model, in program order."""

    flags: tuple[str, ...]
    parts: tuple[Part, ...]
    notes: tuple[str, ...] = ()
    precision: PrecisionPlan | None = None
    """The sites are those of the model after it was narrowed like this."""
    read_otherwise: frozenset[str] = frozenset()
    """These operations were faster in the model when direct and not Winograd's, or apart."""
    stock_mode: str = "default"
    """What no recipe takes was fastest in this mode of IREE's."""

    def __post_init__(self) -> None:
        # The planner applies this rule last. Checking it here keeps any later step from undoing it.
        if inexact := [part.name for part in self.parts if part.breaks_exactness]:
            raise ValueError(f"{inexact[0]} has an inexact config in front of a step function")


def replacements(sites: Sequence[Site], plan: Plan) -> dict[int, tuple[Match, Config]]:
    """Return the match and the config of each part that is replaced, by its place in the plan."""
    return {
        place: (site.match, part.config)
        for place, (site, part) in enumerate(zip(sites, plan.parts, strict=True))
        if site.match and part.config and part.is_replaced
    }


def is_exact(operation: Operation, config: Config) -> bool:
    """Tell whether the config adds up the operation's own terms, which Winograd's does not."""
    return not recipe_of(config).error_bound(Dispatch(operation, config))
