from pathlib import Path

from . import options as o


def clean(generated_dir: o.GeneratedDir = Path()) -> None:
    """Delete the cached binaries. Results, sources and the Manifest are kept.

    Example: dispatch-profiler clean
    """
    from ..core.errors import counted
    from ..core.files import Workspace, locked
    from ..toolchain.cache import Cache
    from .console import record

    cache = Cache(Workspace.under(generated_dir).cache)
    if files := cache.files():
        with locked(cache.folder, exclusive=True):
            for _, _, path in (files := cache.files()):
                path.unlink(missing_ok=True)
    freed = sum(size for _, size, _ in files)
    record(files=len(files), bytes=freed)
    print(f"Freed {freed / 2**20:.1f} MiB in {counted(len(files), 'file')} of {cache.folder}")
