"""Calling a benchmark's own code. This runs in a helper process, one for each file."""

import importlib.util
import sys
import time
from dataclasses import dataclass
from functools import cache
from math import isfinite
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from iree.compiler import ir

from ...core.errors import ProfilerError
from ...models.graph.ir import first_diagnostic
from ...models.importers.mlir_module import entry_point
from ...models.importers.signatures import inputs_of
from ...models.rewriting.f64 import f64_flags
from ...models.rewriting.lowering import computed_elements
from ...models.samples import ModelWorkload, relative_error, sample_inputs
from ...models.signature import Sizes
from ...operations.cases import Case
from .discovery import PREFIX
from .run_config import BenchmarkRunConfig

_SPARSE = (
    "it uses the sparse_tensor dialect, which IREE does not have. Pass a sparse matrix as "
    "explicit arrays of indices and values, as examples/benchmark_sparse.py does"
)


@dataclass(frozen=True)
class Prepared:
    mlir: str
    function: str
    flags: tuple[str, ...]
    workload: ModelWorkload
    flops: float | None
    pass_seconds: float


@cache
def _imported(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if spec is None or spec.loader is None:
        raise ProfilerError("it is not a Python file")
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _explained(error: Exception) -> Exception:
    if "sparse_tensor" in str(error):
        return ProfilerError(_SPARSE)
    if isinstance(error, ir.MLIRError):
        return ProfilerError(f"its MLIR is not valid: {first_diagnostic(error)}")
    return error


def functions_in(path: Path) -> list[str]:
    try:
        members = vars(_imported(path)).items()
    except Exception as error:
        raise _explained(error) from None
    return [name for name, member in members if name.startswith(PREFIX) and callable(member)]


def prepare(path: Path, name: str) -> Prepared:
    try:
        with ir.Context(), ir.Location.unknown():
            return _prepare(_imported(path), name)
    except Exception as error:
        raise _explained(error) from None


def _prepare(file: ModuleType, name: str) -> Prepared:
    config = getattr(file, name)()
    if not isinstance(config, BenchmarkRunConfig):
        raise ProfilerError(
            f"it returns {type(config).__name__}, not a profiler.BenchmarkRunConfig"
        )
    module = ir.Module.parse(config.module) if isinstance(config.module, str) else config.module
    if not isinstance(module, ir.Module):
        raise ProfilerError("its module is neither MLIR text nor an iree.compiler.ir.Module")
    own = f"setup_passes_for_{name.removeprefix(PREFIX)}"
    started = time.monotonic()
    if set_up := getattr(file, own, None) or getattr(file, "setup_passes", None):
        with module.context, ir.Location.unknown():
            returned = set_up(module)
            returned = ir.Module.parse(returned) if isinstance(returned, str) else returned
        module = returned if isinstance(returned, ir.Module) else module
    seconds = time.monotonic() - started
    module.operation.verify()
    mlir = str(module)
    if "sparse_tensor." in mlir:
        raise ProfilerError(_SPARSE)
    function, entry = entry_point(module, config.function)
    flags = (
        [config.compile_flags] if isinstance(config.compile_flags, str) else config.compile_flags
    )
    if config.flops is not None and not (isfinite(config.flops) and config.flops >= 0):
        raise ProfilerError("its flops must be a number of 0 or more")
    arrays, elements = _arguments(entry, config), computed_elements(module)
    case = Case(
        "the sample inputs", arrays, _arrays(config.expected), relative=relative_error(elements)
    )
    workload = ModelWorkload([arrays], [case] if case.expected else [])
    flops = None if config.flops is None else float(config.flops)
    flags = (*f64_flags(module), *map(str, flags))
    return Prepared(mlir, function, flags, workload, flops, seconds)


def _arrays(given: Any) -> list[Any]:
    several = given if isinstance(given, list | tuple) else [] if given is None else [given]
    return [np.asarray(each) for each in several]


def _arguments(entry: Any, config: BenchmarkRunConfig) -> list[Any]:
    declared, given = inputs_of(entry), _arrays(config.arguments)
    if config.arguments is not None and len(given) != len(declared):
        raise ProfilerError(
            f"its function takes {len(declared)} arguments, and it gives {len(given)}"
        )
    if not given and any(name for each in declared for name in each.dims):
        raise ProfilerError("its function has dynamic shapes, so it has to give arguments")
    samples = {each.name: array for each, array in zip(declared, given, strict=False)}
    sizes = Sizes(samples={name: array.shape for name, array in samples.items()})
    return sample_inputs(sizes.fix(declared), samples)
