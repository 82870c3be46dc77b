"""Placing and scheduling threads. Where the system does not allow it, nothing happens."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle
from pathlib import Path

from ..core.target import Runtime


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


@contextmanager
def without_preempting(runtime: Runtime) -> Iterator[None]:
    """Make the calling thread wait its turn when IREE's workers wake it.

    Otherwise it takes the core from the worker that woke it, and spins until that same worker
    is done: a whole time slice, or several times a small kernel's time.
    """
    with ExitStack() as restore:
        if runtime.driver == "local-task" and hasattr(os, "SCHED_BATCH"):
            with suppress(OSError):
                if os.sched_getscheduler(0) == os.SCHED_OTHER:
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                    restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
