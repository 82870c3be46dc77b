"""From shapes to a Manifest and its sources."""

from ..backends.registry import backend_of
from ..core.files import StrPath, Workspace
from ..core.limits import usable_memory
from ..core.target import Target
from ..generators.configs import promising
from ..generators.filters import Filter
from ..generators.problems import Shapes, problems_for
from ..generators.sweep import check_fits_memory
from ..manifest import Manifest
from ..recipes.config import Dispatch
from .sources import write_source


def build_manifest(
    shapes: Shapes, target: Target, selection: Filter, max_configs: int | None = None
) -> Manifest:
    problems = problems_for(shapes, selection.kinds, backend_of(target).default_suite)
    manifest = Manifest(target)
    names = [problem.operation.name for problem in problems]
    for problem in problems:
        operation = problem.operation
        if not selection.accepts_kind(operation):
            continue
        dispatches = promising(operation, target, problem.slices, max_configs)
        dispatches += [Dispatch(operation, config) for config in problem.own_configs(target)]
        if selected := [dispatch for dispatch in dispatches if selection.accepts(dispatch)]:
            check_fits_memory(operation, usable_memory())
            manifest.extend(selected)
        elif len(names) < 5000:
            names += [dispatch.name for dispatch in dispatches]
    if not manifest:
        raise selection.nothing_matches(names)
    return manifest


def write(manifest: Manifest, generated_dir: StrPath) -> None:
    workspace = Workspace.under(generated_dir)
    for dispatches in manifest.with_defaults().by_operation().values():
        write_source(workspace, manifest.target, dispatches)
    manifest.dump(generated_dir)
