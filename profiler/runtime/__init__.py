"""Loads and calls a model from the output folder of `tune-model`.

This package needs only NumPy, ml_dtypes and IREE's runtime. Its imports are relative, and none
leaves it, so that the same code can be installed alone as `profiler_runtime`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import ProfilerError

if TYPE_CHECKING:
    from .inputs import TensorInfo
    from .model import LoadedModel, load
    from .session import ModelSession

__all__ = ["LoadedModel", "ModelSession", "ProfilerError", "TensorInfo", "load"]


def __getattr__(name: str) -> object:
    # Every command imports this package's errors, and `--help` must not wait for NumPy and IREE.
    if name in __all__:
        return getattr(import_module(".model", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
