"""Building a model with the winners that the store has, with no measuring."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..core.errors import ProfilerError
from ..core.files import Workspace
from ..core.operation import Operation
from ..tuning.export import best_of, entry, exportable
from ..tuning.facility import Facility
from ..tuning.store import Setting, Store
from ..tuning.tuned_file import Entry, parse_entry
from .applying import apply_plan, with_flags
from .model import Model, lower, simplified
from .plan import best_plan
from .sites import find_sites


def build_with_winners(
    model: Model,
    folder: Path,
    facility: Facility,
    setting: Setting,
    flags: Sequence[str],
) -> Path:
    compiler, workspace = facility.compiler.for_models(), facility.workspace
    module = simplified(lower(model, folder, compiler))
    sites = find_sites(module)
    shapes = {reading.operation.plain() for site in sites for reading in site.readings}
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
        return [parse_entry(entry(store, best, rs)) for rs in groups if (best := best_of(rs))]
