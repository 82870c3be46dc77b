from pathlib import Path
from typing import Annotated

from typer import Argument

from . import options as o


def merge(
    sources: Annotated[
        list[Path],
        Argument(metavar="PATH...", help="Stores, or folders that hold one. They are only read."),
    ],
    generated_dir: o.GeneratedDir = Path(),
) -> None:
    """Add the results that another machine measured to this folder's store.

    Example: dispatch-profiler merge from-gpu-machine/generated
    """
    from contextlib import ExitStack

    from ..core.errors import counted
    from ..core.files import Workspace
    from ..results.store import Store
    from .console import record

    def store_at(path: Path) -> Path:
        places = (path, Workspace.under(path).store)
        return next((place for place in places if place.is_file()), Workspace(path).store)

    with ExitStack() as stack:
        others = [
            stack.enter_context(Store(store_at(path), create=False, read_only=True))
            for path in sources
        ]
        store = stack.enter_context(Store(Workspace.under(generated_dir).store))
        added = {str(other.path): store.merge(other) for other in others}
    record(new_measurements=added)
    for path, count in added.items():
        print(f"{path}: {counted(count, 'new measurement')}")
