"""SHARK Studio's config files: the n-th entry goes on the n-th matching op."""

from collections.abc import Sequence
from dataclasses import replace

from ...backends.registry import backend_of
from ...core.errors import ProfilerError
from ...core.target import Target
from ...operations.base import Operation
from ...operations.product import Product
from ...recipes.base import check_config
from ...recipes.config import Dispatch
from ...recipes.shark import Option, OptionsFile, config_of
from ..matching.match import Match
from ..matching.products import Family
from ..matching.sites import Fit, Site
from .plan import Part, Plan


def legacy_plan(sites: Sequence[Site], file: OptionsFile, target: Target) -> Plan:
    """The plan's notes say what could not be translated."""
    backend, notes, parts = backend_of(target), [], []
    if len(sites) != len(file.options):
        notes.append(
            f"entries and matching ops differ in number: the file has {len(file.options)} and the "
            f"model {len(sites)}, so only the first {min(len(sites), len(file.options))} are paired"
        )
    for number, (site, option) in enumerate(zip(sites, file.options, strict=False), 1):
        remarks = [f"{key} has no meaning in today's IREE" for key in option.model_extra or ()]
        try:
            if not (match := site.match) or not option.backend:
                raise ProfilerError(site.reason or "its entry leaves it to IREE")
            if option.operation and not _is_for(option, match.operation):
                remarks.append(f"it is for {option.operation}, and goes on {match.operation.name}")
            config = config_of(option, match.operation, site.family == Family.BMM, remarks, target)
            check_config(Dispatch(match.operation, config), target)
            parts.append(replace(Part.at(site), config=config))
        except ProfilerError as error:
            parts.append(Part.at(site).left_alone(str(error).rstrip(".")))
        notes += [f"entry {number}: {remark}" for remark in remarks]
    parts += [Part.at(site).left_alone("no entry is left for it") for site in sites[len(parts) :]]
    return Plan(tuple(backend.target_flags(target)), tuple(parts), tuple(notes))


def fit_as_written(match: Match) -> Fit:
    """SHARK's options count the ops as they are written, and tile them so."""
    return Fit.OWN if isinstance(match.operation, Product) and match.is_as_written else Fit.NONE


def _is_for(option: Option, operation: Operation) -> bool:
    try:
        return Operation.parse(option.operation).as_in_models() == operation.as_in_models()
    except ProfilerError:
        return False
