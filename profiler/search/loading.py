"""A winner as a Python function."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..backends.registry import runtime_for
from ..core.arrays import NUMPY_TYPES, Array
from ..core.errors import ProfilerError
from ..core.program import Program
from ..core.target import Runtime, Target
from ..measure.device import Device
from ..measure.kernel import Kernel
from ..measure.pinning import without_preempting
from ..measure.runner import KernelError, Runner
from ..operations.base import Operation
from ..toolchain.compiler import CompileOptions, Compiler


def load(
    operation: Operation,
    target: Target,
    program: Program,
    cache: Path,
    bin_dir: Path | None,
    device: str | None,
) -> Callable[..., Array]:
    compiler = Compiler(cache, target, CompileOptions(bin_dir=bin_dir))
    (build,) = compiler.build([program], alone=True)
    if build.failure:
        raise ProfilerError(f"cannot rebuild the winner of {operation.name}: {build.reason}")
    call = caller(runtime_for(target, device), Kernel(compiler.cache.path(build), build.function))
    names = [each.name for each in operation.arguments]

    def kernel(*given: Array, **named: Array) -> Array:
        rest = [named.pop(name) for name in names[len(given) :] if name in named]
        arrays = [np.asarray(array) for array in (*given, *rest, *named.values())]
        if named or len(arrays) != len(names):
            raise ProfilerError(f"{operation.name} takes these arrays: {', '.join(names)}.")
        for array, name, (shape, element) in zip(arrays, names, operation.operands, strict=True):
            dtype = NUMPY_TYPES[element]
            if (array.shape, array.dtype) != (shape, dtype):
                raise ProfilerError(
                    f"{operation.name} takes {name} as {dtype} of shape {shape}, not "
                    f"{array.dtype} of shape {array.shape}."
                )
        return call(arrays)[0]

    return kernel


def caller(runtime: Runtime, kernel: Kernel) -> Callable[[list[Array]], list[Array]]:
    return (_in_process if runtime.cpus else _in_worker)(runtime, kernel)


def _in_process(runtime: Runtime, kernel: Kernel) -> Callable[[list[Array]], list[Array]]:
    device = Device(replace(runtime, pinned=False))
    launch = device.function(kernel.module, kernel.function)

    def call(arrays: list[Array]) -> list[Array]:
        with without_preempting(runtime):
            return device.download(launch(device.upload(arrays)))

    return call


def _in_worker(runtime: Runtime, kernel: Kernel) -> Callable[[list[Array]], list[Array]]:
    """A GPU's driver may be found only on a search path that is set before a process starts."""
    runner = Runner(runtime)

    def call(arrays: list[Array]) -> list[Array]:
        try:
            return runner.call(kernel, arrays)
        except KernelError as error:
            raise ProfilerError(str(error)) from None

    weakref.finalize(call, runner.close)
    return call
