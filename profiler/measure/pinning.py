"""Placing and scheduling threads. Where the system does not allow it, nothing happens."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle
from pathlib import Path


def pin(cpus: Sequence[int], thread: int = 0) -> None:
    """Keep a thread, by default the calling one, on these cores. Threads it starts inherit them."""
    if cpus and hasattr(os, "sched_setaffinity"):
        with suppress(OSError):
            os.sched_setaffinity(thread, cpus)


def spread_library_threads(cpus: Sequence[int]) -> None:
    """Give the helper threads of BLAS and OpenMP a core each. IREE pins its own."""
    helpers = []
    for task in Path("/proc/self/task").glob("*"):
        with suppress(OSError):
            is_ours = (task / "comm").read_text().startswith("iree")
            if not is_ours and int(task.name) != threading.get_native_id():
                helpers.append(int(task.name))
    # A pool's threads have consecutive numbers, so each pool covers all the cores.
    for thread, cpu in zip(sorted(helpers), cycle(cpus), strict=False):
        pin([cpu], thread)
