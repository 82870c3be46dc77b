"""The CPUs that this process may use, within its affinity and its cgroups."""

import os
from contextlib import suppress
from math import ceil
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cgroup_folders(controller: str) -> list[Path]:
    """List this process's cgroup and its ancestors, in v2 and v1, since every limit applies."""
    folders = [_CGROUPS, _CGROUPS / controller]
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                root = _CGROUPS / controller if controllers else _CGROUPS
                folders += [root / each for each in (own, *own.parents)]
    return folders


def usable_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usable_cpu_count() -> int:
    """Count the CPUs that can be busy at once. Past a cgroup's quota, threads are throttled."""
    count = len(usable_cpus())
    for folder in cgroup_folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                words = " ".join((folder / name).read_text() for name in names).split()
                quota, period = map(int, words)
                if quota > 0:
                    count = min(count, ceil(quota / period))
    return count
