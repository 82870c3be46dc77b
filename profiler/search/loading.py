"""A winner as a Python function."""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ..backends.registry import runtime_for
from ..core.arrays import NUMPY_TYPES, Array
from ..core.errors import ProfilerError, summary_of
from ..core.program import PREPARED, Program
from ..core.sizes import Variable, fits, shape_label
from ..core.target import Runtime
from ..measure.device import KernelDevice
from ..measure.kernel import Kernel
from ..measure.runner import KernelError, Runner
from ..operations.base import Operand, Operation
from ..runtime.folder import ModuleFiles
from ..runtime.gpu_process import open_module
from ..runtime.module import Traits
from ..runtime.options import without_preempting
from ..toolchain.compiler import Compiler

Call = Callable[[list[Array]], list[Array]]


def load(
    operation: Operation,
    program: Program,
    compiler: Compiler,
    device: str | None,
    bound: Sequence[Array] = (),
) -> Callable[..., Array]:
    """Build a program as a Python function. If `bound` gives the constants, it takes the rest."""
    (build,) = compiler.build([program], alone=True)
    if build.failure:
        raise ProfilerError(f"cannot rebuild the winner of {operation.name}: {build.reason}")
    arguments = operation.arguments
    places = [place for place, each in enumerate(arguments) if each.is_constant]
    is_prepared = f"@{build.function}{PREPARED}(" in program.mlir
    kernel = Kernel(compiler.cache.path(build), build.function)
    call = caller(runtime_for(compiler.target, device), kernel, places if is_prepared else ())
    constants = _checked(operation, [arguments[p] for p in places], bound, {}) if bound else []
    constants = list(map(_frozen, constants))
    taken = [each for each in arguments if not (bound and each.is_constant)]

    def function(*given: Array, **named: Array) -> Array:
        arrays = _checked(operation, taken, given, named)
        if bound:
            arrays[places[0] : places[0]] = constants
        return call(arrays)[0]

    return function


def _checked(
    operation: Operation,
    wanted: Sequence[Operand],
    given: Sequence[Array],
    named: Mapping[str, Array],
) -> list[Array]:
    names = [each.name for each in wanted]
    if len(given) > len(names) or sorted(named) != sorted(names[len(given) :]):
        raise ProfilerError(f"{operation.name} takes these arrays: {', '.join(names) or 'none'}.")
    arrays = [np.asarray(each) for each in (*given, *map(named.get, names[len(given) :]))]
    sizes: dict[Variable, int] = {}
    for array, operand in zip(arrays, wanted, strict=True):
        dtype = NUMPY_TYPES[operand.element]
        if array.dtype != dtype or not fits(operand.shape, array.shape, sizes):
            raise ProfilerError(
                f"{operation.name} takes {operand.name} as {dtype} of shape "
                f"{shape_label(operand.shape)}, not {array.dtype} of shape {array.shape}."
            )
    return arrays


def _frozen(array: Array) -> Array:
    if array.flags.writeable or array.base is not None:
        array = array.copy()
        array.flags.writeable = False
    return array


def caller(runtime: Runtime, kernel: Kernel, constants: Sequence[int] = ()) -> Call:
    """Return a function on arrays. The arguments at `constants` are packed only if they change."""
    if not constants:
        files = ModuleFiles(kernel.module, kernel.parameters)
        options = replace(runtime, pinned=False).options
        return partial(open_module(files, options, Traits(has_state=False)).call, kernel.function)
    call = (_in_process if runtime.cpus else _in_worker)(runtime, kernel, constants)
    lock = threading.Lock()

    def in_turn(arrays: list[Array]) -> list[Array]:
        with lock:
            return call(arrays)

    return in_turn


def _in_worker(runtime: Runtime, kernel: Kernel, constants: Sequence[int]) -> Call:
    """A GPU's driver may be found only on a path that is set before a process starts."""
    runner = Runner(runtime)

    def call(arrays: list[Array]) -> list[Array]:
        try:
            return runner.call(kernel, arrays, constants)
        except KernelError as error:
            raise ProfilerError(str(error)) from None

    weakref.finalize(call, runner.close)
    return call


def _in_process(runtime: Runtime, kernel: Kernel, constants: Sequence[int]) -> Call:
    launch = KernelDevice(replace(runtime, pinned=False)).caller(kernel, constants)

    def call(arrays: list[Array]) -> list[Array]:
        try:
            with without_preempting(runtime.driver):
                return launch(arrays)
        except (RuntimeError, ValueError) as error:
            raise ProfilerError(summary_of(error)) from None

    return call
