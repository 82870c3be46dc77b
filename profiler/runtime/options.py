"""Naming a device, and the settings that IREE's runtime opens it with."""

import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from .errors import unknown

MAX_THREADS = 64  # IREE's task executor has no more workers.
_ALIASES = {
    "llvm-cpu": "cpu",
    "local": "cpu",
    "local-sync": "cpu",
    "local-task": "cpu",
    "vulkan-spirv": "vulkan",
}


@dataclass(frozen=True)
class DeviceOptions:
    driver: str
    index: int = 0
    threads: int = 1
    pinned_cpus: tuple[int, ...] = ()
    """IREE's workers are pinned to these cores, if there are any."""
    library_aliases: tuple[tuple[str, str], ...] = ()
    """Each pair is a name that IREE loads a shared library by, and the library's real path."""

    @property
    def is_cpu(self) -> bool:
        return self.driver.startswith("local-")

    @property
    def caches_allocations(self) -> bool:
        """IREE's Vulkan driver fails under the caching allocator."""
        return self.driver != "vulkan"

    @property
    def flags(self) -> list[str]:
        if self.driver == "cuda":  # Its own pool keeps nothing, so each call would allocate.
            return ["--cuda_async_allocations=false"]
        if self.driver != "local-task":
            return []
        if self.pinned_cpus:
            return [f"--task_topology_cpu_ids={','.join(map(str, self.pinned_cpus))}"]
        return [f"--task_topology_group_count={self.threads}"]


def cpu_driver(threads: int) -> str:
    return "local-sync" if threads == 1 else "local-task"


def split_device(device: str, backends: Collection[str]) -> tuple[str, int]:
    """Split `cuda:1` into a backend's name and an index."""
    name, colon, index = device.strip().lower().partition(":")
    name = _ALIASES.get(name, name)
    has_index = name != "cpu" and index.isascii() and index.isdigit() and len(index) < 5
    if name not in backends or (colon and not has_index):
        raise unknown("device", device, backends)
    return name, int(index or 0)


@contextmanager
def without_preempting(driver: str) -> Iterator[None]:
    """Make the calling thread wait its turn when IREE's workers wake it.

    Otherwise it takes the core from the worker that woke it, and spins until that same worker
    is done: a whole time slice, or several times a small kernel's time.
    """
    with ExitStack() as restore:
        if driver == "local-task" and hasattr(os, "SCHED_BATCH"):
            with suppress(OSError):
                if os.sched_getscheduler(0) == os.SCHED_OTHER:
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                    restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
