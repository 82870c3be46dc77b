"""The CPUs and memory that this process may use, within its affinity and its cgroups."""

from contextlib import suppress

import psutil

from ..runtime.limits import cgroup_folders
from ..runtime.limits import usable_cpu_count as usable_cpu_count
from ..runtime.limits import usable_cpus as usable_cpus


def usable_memory() -> int:
    total: int = psutil.virtual_memory().total
    for folder in cgroup_folders("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                total = min(total, int((folder / name).read_text()))
    return total
