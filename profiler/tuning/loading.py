"""A winner as a Python function, which runs in the caller's process."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..backends.registry import runtime_for
from ..core.errors import ProfilerError
from ..core.operation import Operation
from ..core.program import Program
from ..core.target import Target
from ..measure.arrays import NUMPY_TYPES, Array
from ..measure.device import Device
from ..toolchain.compiler import CompileOptions, Compiler


def load(
    operation: Operation, target: Target, program: Program, cache: Path, bin_dir: Path | None
) -> Callable[[Array, Array], Array]:
    compiler = Compiler(cache, target, CompileOptions(bin_dir=bin_dir))
    (build,) = compiler.build([program], alone=True)
    if build.failure:
        raise ProfilerError(f"cannot rebuild the winner of {operation.name}: {build.reason}")
    device = Device(replace(runtime_for(target, None), pinned=False))
    launch = device.function(compiler.cache.path(build), build.function)
    dtype = NUMPY_TYPES[operation.input_type]

    def kernel(lhs: Array, rhs: Array) -> Array:
        arrays = [np.asarray(lhs), np.asarray(rhs)]
        shapes = {"lhs": operation.lhs_shape, "rhs": operation.rhs_shape}
        for array, (name, shape) in zip(arrays, shapes.items(), strict=True):
            if (array.shape, array.dtype) != (shape, dtype):
                raise ProfilerError(
                    f"{operation.name} takes {name} as {dtype} of shape {shape}, not "
                    f"{array.dtype} of shape {array.shape}."
                )
        return device.download(launch(device.upload(arrays)))[0]

    return kernel
