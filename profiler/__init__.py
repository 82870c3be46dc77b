"""An autotuning dispatch profiler for IREE. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .api.models import annotate, profile_model, tune_model
    from .api.sweep import ProfileResults, compile, generate, profile
    from .api.tuning import TuneResults, tune
    from .core.errors import ProfilerError
    from .core.target import Target
    from .manifest import Manifest
    from .measure.measurement import Measurement
    from .measure.statistics import Speedup
    from .models.result import (
        Annotation,
        DispatchProfile,
        ModelChecks,
        ModelOp,
        ModelPrecision,
        ModelProfile,
        ModelResult,
        ModelTiming,
    )
    from .operations.base import Operation
    from .recipes.config import Config, Dispatch
    from .runtime import LoadedModel, ModelSession, TensorInfo, load
    from .search.result import TuneResult
    from .workflows.bench.run_config import BenchmarkRunConfig
    from .workflows.compile import CompileResult

__all__ = [
    "Annotation",
    "BenchmarkRunConfig",
    "CompileResult",
    "Config",
    "Dispatch",
    "DispatchProfile",
    "LoadedModel",
    "Manifest",
    "Measurement",
    "ModelChecks",
    "ModelOp",
    "ModelPrecision",
    "ModelProfile",
    "ModelResult",
    "ModelSession",
    "ModelTiming",
    "Operation",
    "ProfileResults",
    "ProfilerError",
    "Speedup",
    "Target",
    "TensorInfo",
    "TuneResult",
    "TuneResults",
    "annotate",
    "compile",
    "generate",
    "load",
    "profile",
    "profile_model",
    "tune",
    "tune_model",
]

# Imported on first use, so that `--help` and the worker start quickly.
_HOMES = {
    "api.models": ("annotate", "profile_model", "tune_model"),
    "api.sweep": ("ProfileResults", "compile", "generate", "profile"),
    "api.tuning": ("TuneResults", "tune"),
    "core.errors": ("ProfilerError",),
    "core.target": ("Target",),
    "manifest": ("Manifest",),
    "measure.measurement": ("Measurement",),
    "measure.statistics": ("Speedup",),
    "models.result": (
        "Annotation",
        "DispatchProfile",
        "ModelChecks",
        "ModelOp",
        "ModelPrecision",
        "ModelProfile",
        "ModelResult",
        "ModelTiming",
    ),
    "operations.base": ("Operation",),
    "recipes.config": ("Config", "Dispatch"),
    "runtime": ("LoadedModel", "ModelSession", "TensorInfo", "load"),
    "search.result": ("TuneResult",),
    "workflows.bench.run_config": ("BenchmarkRunConfig",),
    "workflows.compile": ("CompileResult",),
}


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f".{home}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
