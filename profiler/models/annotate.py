"""Applying configs to a model, with no measuring."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..backends.registry import backend_of, conflicts, resolve_target
from ..core.errors import ProfilerError, error_context
from ..core.json_text import validated
from ..core.program import Program
from ..core.target import Target
from ..recipes.config import DEFAULT_CONFIG
from ..recipes.shark import OptionsFile
from ..results.tuned_json import Entry, parse_tuned
from ..toolchain.compiler import Compiler
from .builds import ModelBuilds
from .graph.graph import Graph
from .legacy import legacy_plan, rating_as_written
from .matching.sites import find_sites
from .model import refusal
from .plan import Configs, Plan, best_plan
from .result import Annotation


@dataclass(frozen=True)
class ConfigFile:
    """Of either format."""

    name: str
    target: Target
    """That it is applied for."""
    entries: Sequence[Entry] = ()
    legacy: OptionsFile | None = None
    measured_on: Target | None = None


def parse_configs(name: str, data: object, flags: Mapping[str, Any]) -> ConfigFile:
    """`flags` say what target the user wants, if any."""
    with error_context(name):
        if not isinstance(data, dict) or "options" not in data or "entries" in data:
            stated, entries = parse_tuned(data)
            return ConfigFile(name, _wanted_target(stated, flags), entries, measured_on=stated)
        legacy = validated(OptionsFile, data)
        wanted = resolve_target(**{**flags, "device": flags.get("device") or legacy.backend})
        if wanted.backend != legacy.backend:
            raise ProfilerError(f"its options are for {legacy.backend}, not for {wanted}.")
        return ConfigFile(name, wanted, legacy=legacy)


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


def annotate_model(
    builds: ModelBuilds, file: ConfigFile, search_op: str, compiler: Compiler
) -> tuple[Annotation, Program]:
    graph, name = builds.graph(), builds.model.name
    with error_context(file.name):
        plan, notes = _plan(graph, file, search_op)
    if not any(choice.config for choice in plan.choices):
        lines = [*notes, *dict.fromkeys(f"{c.site.name}: {c.reason}" for c in plan.choices)][:12]
        found = (
            "".join(f"\n  {line}" for line in lines)
            or f" It has no op for --search-op={search_op}."
        )
        raise ProfilerError(f"none of the configs in {file.name} applies to {name}.{found}")
    with error_context(file.name):
        rewritten = builds.rewritten(graph, plan, is_final=True)
    (build,) = compiler.build([rewritten.program])
    if build.failure:
        (plain,) = compiler.build([builds.stock()["default"]])
        if plain.failure:
            raise ProfilerError(f"{name}: {refusal(builds.model, plain.reason)}")
        raise ProfilerError(f"{file.name}: IREE refuses one of its configs: {build.reason}")
    outcomes = rewritten.outcomes(build.missing)
    if not any(op.applied for op in outcomes):
        raise ProfilerError(f"none of the configs in {file.name} reached code generation.")
    if all(op.config == DEFAULT_CONFIG for op in outcomes if op.applied):
        notes.append("IREE's default is the best config of each op, so nothing was changed")
    return Annotation(rewritten.program.flags, tuple(outcomes), tuple(notes)), rewritten.program


def _plan(graph: Graph, file: ConfigFile, search_op: str) -> tuple[Plan, list[str]]:
    configs = Configs(file.target, file.entries, borrows=True, measured_on=file.measured_on)
    sites = find_sites(graph, rating_as_written if file.legacy else configs.rating)
    wanted = [site for site in sites if site.is_selected(search_op, as_written=bool(file.legacy))]
    if file.legacy:
        return legacy_plan(wanted, file.legacy, file.target)
    return best_plan(wanted, configs, "no config matches it"), []
