"""An autotuning dispatch profiler for IREE. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .api import TuneResults, annotate, tune, tune_model
    from .bench.config import BenchmarkRunConfig
    from .core.config import Config, Dispatch
    from .core.errors import ProfilerError
    from .core.operation import Operation
    from .core.target import Target
    from .manifest import Manifest
    from .measure.statistics import Speedup
    from .models.result import Annotation, ModelOp, ModelResult
    from .tuning.result import TuneResult

__all__ = [
    "Annotation",
    "BenchmarkRunConfig",
    "Config",
    "Dispatch",
    "Manifest",
    "ModelOp",
    "ModelResult",
    "Operation",
    "ProfilerError",
    "Speedup",
    "Target",
    "TuneResult",
    "TuneResults",
    "annotate",
    "tune",
    "tune_model",
]

# Imported on first use, so that `--help` and the worker start quickly.
_HOMES = {
    "Annotation": "models.result",
    "BenchmarkRunConfig": "bench.config",
    "Config": "core.config",
    "Dispatch": "core.config",
    "Manifest": "manifest",
    "ModelOp": "models.result",
    "ModelResult": "models.result",
    "Operation": "core.operation",
    "ProfilerError": "core.errors",
    "Speedup": "measure.statistics",
    "Target": "core.target",
    "TuneResult": "tuning.result",
    "TuneResults": "api",
    "annotate": "api",
    "tune": "api",
    "tune_model": "api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
