"""Building a model with the winners that the store has, with no measuring."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..core.errors import ProfilerError
from ..core.files import Workspace
from ..core.program import with_flags
from ..executors.local import Executor
from ..operations.base import Operation
from ..results.store import Setting, Store
from ..results.tuned_json import Entry, parse_entry
from ..results.winners import best_entry, exportable
from .applying import apply_plan
from .matching.sites import find_sites
from .model import Model, lower, simplified
from .plan import best_plan


def build_with_winners(
    model: Model,
    folder: Path,
    executor: Executor,
    setting: Setting,
    flags: Sequence[str],
) -> Path:
    compiler, workspace = executor.compiler.for_models(), executor.workspace
    module = simplified(lower(model, folder, compiler))
    sites = find_sites(module)
    shapes = {match.operation.plain() for site in sites for match in site.matches}
    plan = best_plan(sites, _entries(workspace, setting, shapes), compiler.target, "not tuned")
    plan = replace(plan, flags=with_flags(plan.flags, flags))
    (build,) = compiler.build(
        [apply_plan(module, plan, compiler.target, folder / "tuned.mlir").program]
    )
    if build.failure:
        raise ProfilerError(f"{model.name}: IREE cannot compile it: {build.reason}")
    return compiler.cache.path(build)


def _entries(workspace: Workspace, setting: Setting, shapes: set[Operation]) -> list[Entry]:
    if not workspace.store.is_file():
        return []
    with Store(workspace.store) as store:
        wanted = (each for each in store.operations(setting.key) if each.plain() in shapes)
        groups = (exportable(store.records(setting.key, operation)) for operation in wanted)
        return [parse_entry(each) for records in groups if (each := best_entry(store, records))]
