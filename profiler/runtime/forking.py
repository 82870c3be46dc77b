"""Keeping loaded models usable in the child of a fork, which has none of its parent's threads."""

import ctypes
import os
from typing import Protocol
from weakref import WeakSet


class ForkAware(Protocol):
    def after_fork(self) -> None:
        """Let go of whatever belongs to the parent. This is called in the child."""


_watched: WeakSet[ForkAware] = WeakSet()


def watch_forks(owner: ForkAware) -> None:
    _watched.add(owner)


def never_free(value: object) -> None:
    """Leak an object, even at exit. IREE's destructors would wait for the parent's threads."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _after_fork() -> None:
    for owner in list(_watched):
        owner.after_fork()


os.register_at_fork(after_in_child=_after_fork)
