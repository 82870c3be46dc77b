"""An autotuning dispatch profiler for IREE. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .api import TuneResults, tune
    from .core.config import Config, Dispatch
    from .core.errors import ProfilerError
    from .core.operation import Operation
    from .core.target import Target
    from .manifest import Manifest
    from .measure.statistics import Speedup
    from .tuning.result import TuneResult

__all__ = [
    "Config",
    "Dispatch",
    "Manifest",
    "Operation",
    "ProfilerError",
    "Speedup",
    "Target",
    "TuneResult",
    "TuneResults",
    "tune",
]

# Imported on first use, so that `--help` and the worker start quickly.
_HOMES = {
    "Config": "core.config",
    "Dispatch": "core.config",
    "Manifest": "manifest",
    "Operation": "core.operation",
    "ProfilerError": "core.errors",
    "Speedup": "measure.statistics",
    "Target": "core.target",
    "TuneResult": "tuning.result",
    "TuneResults": "api",
    "tune": "api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
