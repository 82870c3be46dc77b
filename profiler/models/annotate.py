"""Applying stored configs to a model, with no measuring."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..backends.registry import TargetFlags, backend_of, conflicts, resolve_target
from ..core.errors import ProfilerError, error_context
from ..core.json_text import validated
from ..core.target import Target
from ..recipes.config import DEFAULT_CONFIG
from ..recipes.shark import OptionsFile
from ..results.tuned_json import Entry, parse_tuned
from ..toolchain.compiler import Compiler
from .applying import apply_plan, model_flags
from .bindings import ops_of_functions, parse_file
from .legacy import legacy_plan
from .matching.sites import Site, find_sites
from .model import Model, file_program, lower, simplified
from .plan import Plan, best_plan
from .result import Annotation

_INPUT_DIALECTS = ("torch", "torch_c", "tm_tensor", "stablehlo", "chlo", "vhlo", "tosa")


@dataclass(frozen=True)
class Configs:
    """A file of configs, of either format."""

    name: str
    target: Target
    entries: Sequence[Entry] = ()
    legacy: OptionsFile | None = None


def parse_configs(name: str, data: object, flags: Mapping[str, Any]) -> Configs:
    """`flags` say what target the user wants, if any."""
    with error_context(name):
        if not isinstance(data, dict) or "options" not in data or "entries" in data:
            target, entries = parse_tuned(data)
            _check_target(target, flags)
            return Configs(name, target, entries)
        legacy = validated(OptionsFile, data)
        wanted = resolve_target(**{**flags, "device": flags.get("device") or legacy.backend})
        if wanted.backend != legacy.backend:
            raise ProfilerError(f"its options are for {legacy.backend}, not for {wanted}.")
        return Configs(name, wanted, legacy=legacy)


def _check_target(target: Target, flags: TargetFlags) -> None:
    if wrong := " ".join(conflicts(target, flags)):
        raise ProfilerError(
            f"its configs were made for {target}, which {wrong} contradicts. Drop that, or tune "
            "for that target."
        )


def annotate_model(
    model: Model, configs: Configs, search_op: str, compiler: Compiler, folder: Path
) -> tuple[Annotation, Path]:
    """The result, and the file in `folder` that holds its MLIR."""
    source, module = _in_linalg(model, folder, compiler)
    plan, notes = _plan(find_sites(module), configs, search_op)
    if not any(choice.config for choice in plan.choices):
        lines = [*notes, *dict.fromkeys(f"{c.name}: {c.reason}" for c in plan.choices)][:12]
        found = (
            "".join(f"\n  {line}" for line in lines)
            or f" It has no op for --search-op={search_op}."
        )
        raise ProfilerError(
            f"none of the configs in {configs.name} applies to {model.name}.{found}"
        )
    target, path = configs.target, folder / "tuned_model.mlir"
    plain_flags = model_flags(module, target, backend_of(target).target_flags(target))
    with error_context(configs.name):
        rewritten = apply_plan(module, plan, target, path)
    del module
    (build,) = compiler.build([rewritten.program])
    if build.failure:
        (plain,) = compiler.build([file_program(source, plain_flags)])
        if plain.failure:
            raise ProfilerError(f"{model.name}: IREE cannot compile it: {plain.reason}")
        raise ProfilerError(f"{configs.name}: IREE refuses one of its configs: {build.reason}")
    outcomes = rewritten.outcomes(build.missing)
    if not any(op.applied for op in outcomes):
        raise ProfilerError(f"none of the configs in {configs.name} reached code generation.")
    if all(op.config == DEFAULT_CONFIG for op in outcomes if op.applied):
        notes.append("IREE's default is the best config of each op, so nothing was changed")
    return Annotation(rewritten.program.flags, tuple(outcomes), tuple(notes)), path


def _in_linalg(model: Model, folder: Path, compiler: Compiler) -> tuple[Path, Any]:
    """A user's own MLIR keeps its functions, and is not touched if it is in linalg already."""
    if model.is_as_written:
        with error_context(model.name):
            module = parse_file(model.path)
        if not any(op.name.partition(".")[0] in _INPUT_DIALECTS for op in ops_of_functions(module)):
            return model.path, module
        del module
    source = lower(model, folder, compiler)
    return source, (parse_file if model.is_as_written else simplified)(source)


def _plan(sites: list[Site], configs: Configs, search_op: str) -> tuple[Plan, list[str]]:
    def is_wanted(site: Site) -> bool:
        return site.is_selected(search_op, as_written=bool(configs.legacy))

    wanted = list(filter(is_wanted, sites))
    with error_context(configs.name):
        if configs.legacy:
            return legacy_plan(wanted, configs.legacy, configs.target)
        return best_plan(wanted, configs.entries, configs.target, "no config matches it"), []
