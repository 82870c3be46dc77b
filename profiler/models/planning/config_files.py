"""Files of configs that users give: tuned JSON, or SHARK Studio's options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ...backends.registry import backend_of, conflicts, resolve_target
from ...core.errors import ProfilerError, error_context, unknown
from ...core.json_text import read_json, validated
from ...core.target import Target
from ...operations.conv import Conv
from ...recipes.shark import OptionsFile
from ...results.tuned_json import Entry, parse_tuned, tuned_document
from ..matching.products import Family
from ..matching.sites import Site
from .configs import Configs
from .known import Known
from .legacy import fit_as_written, legacy_plan
from .planner import Planner
from .precision import PrecisionPlan

_SEARCH_OPS = ("matmul", "bmm", "conv", "all")
_FAMILIES = {"batch_matmul": "bmm", **dict.fromkeys(Conv.kinds, "conv")}


def parse_search_op(text: str) -> str:
    name = _FAMILIES.get(text.strip().lower(), text.strip().lower())
    if name not in _SEARCH_OPS:
        raise unknown("--search-op", text, _SEARCH_OPS)
    return name


def _is_selected(site: Site, search_op: str, *, as_written: bool) -> bool:
    if as_written:
        return site.family not in (None, Family.OTHER) and search_op in ("all", site.family)
    # A batch of one, or a batch that shares its weights, is a matmul too.
    family_of_kind = _FAMILIES.get(site.kind, site.kind.rpartition("_")[2])
    return search_op in ("all", site.family, family_of_kind)


@dataclass(frozen=True)
class ConfigFile:
    name: str
    target: Target
    """The configs are applied for this target."""
    entries: Sequence[Entry] = ()
    legacy: OptionsFile | None = None
    measured_on: Target | None = None

    def planner(self, search_op: str) -> Planner:
        selects = partial(_is_selected, search_op=search_op, as_written=bool(self.legacy))
        if self.legacy:
            plan = partial(legacy_plan, file=self.legacy, target=self.target)
            return Planner(fit_as_written, plan, selects)
        configs = Configs(self.target, self.entries, borrows=True, measured_on=self.measured_on)
        return replace(Planner.of(configs), selects=selects)


def parse_configs(name: str, data: object, flags: Mapping[str, Any]) -> ConfigFile:
    """Read either format. `flags` say what target the user wants, if any."""
    with error_context(name):
        if not isinstance(data, dict) or "options" not in data or "entries" in data:
            stated, entries = parse_tuned(data)
            return ConfigFile(name, _wanted_target(stated, flags), entries, measured_on=stated)
        legacy = validated(OptionsFile, data)
        wanted = resolve_target(**{**flags, "device": flags.get("device") or legacy.backend})
        if wanted.backend != legacy.backend:
            raise ProfilerError(f"its options are for {legacy.backend}, not for {wanted}.")
        return ConfigFile(name, wanted, legacy=legacy)


def read_tuned(path: Path, flags: Mapping[str, Any]) -> tuple[Known, Target]:
    """Read a tuned.json to plan from, and return it with the target to build for."""
    data = read_json(path)
    file = parse_configs(str(path), data, flags)
    if file.legacy:
        raise ProfilerError(f"{path} holds SHARK Studio's options, which only `annotate` takes.")
    document = tuned_document(data)
    with error_context(str(path)):
        precision = PrecisionPlan.from_json(document.precision) if document.precision else None
    known = Known(
        document.entries, file.measured_on, precision=precision, stock_mode=document.stock_mode
    )
    return replace(known, read_otherwise=frozenset(document.read_otherwise)), file.target


def _wanted_target(stated: Target, flags: Mapping[str, Any]) -> Target:
    backend, given = backend_of(stated), {k: v for k, v in flags.items() if v is not None}
    own = f"{stated.backend}_arch"
    if wrong := " ".join(
        conflicts(stated, {k: v for k, v in given.items() if k not in (own, "threads")})
    ):
        raise ProfilerError(
            f"its configs were made for {stated}, which {wrong} contradicts. Drop that, or tune "
            "for that target."
        )
    if own not in given:
        backend.check_compilable(stated)
        if stated.backend != "cpu":
            return replace(stated, model="")
    return backend.target(given.get(own, stated.arch), given.get("threads", stated.threads), 0)
