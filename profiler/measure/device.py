"""IREE's runtime: one device, the modules on it, and arrays going to and fro."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np

from ..core.arrays import NUMPY_TYPES, Array
from ..core.errors import ProfilerError, summary_of
from ..core.program import PREPARE, PREPARED
from ..core.target import Runtime
from .kernel import Kernel

_HAL_TYPES = {
    "f64": rt.HalElementType.FLOAT_64,
    "f32": rt.HalElementType.FLOAT_32,
    "f16": rt.HalElementType.FLOAT_16,
    "bf16": rt.HalElementType.BFLOAT_16,
    "i32": rt.HalElementType.INT_32,
    "i8": rt.HalElementType.INT_8,
    "i64": rt.HalElementType.INT_64,
    "i16": rt.HalElementType.INT_16,
    "i1": rt.HalElementType.BOOL_8,
    **{f"ui{bits}": getattr(rt.HalElementType, f"UINT_{bits}") for bits in (8, 16, 32, 64)},
}
_TO_HAL = {NUMPY_TYPES[name]: hal for name, hal in _HAL_TYPES.items()}
_FROM_HAL = {int(hal): dtype for dtype, hal in _TO_HAL.items()} | {
    int(getattr(rt.HalElementType, f"SINT_{bits}")): NUMPY_TYPES[f"i{bits}"]
    for bits in (8, 16, 32, 64)
}
# A NaN in every float type, and far from any small integer.
_POISON = np.array([0x7FFF7FFF], np.uint32)

Values = Any
"""A list of buffers on the device."""
Launch = Callable[[Values], Values]


class Device:
    def __init__(self, runtime: Runtime) -> None:
        rt._binding.disable_leak_checker()
        self._on_host = bool(runtime.cpus)
        try:
            if runtime.flags:
                rt.flags.parse_flags(*runtime.flags)
            driver = rt.get_driver(runtime.driver)
            info = driver.query_available_devices()[runtime.index]
            self._device = driver.create_device(
                info, allocators=["caching"] if runtime.caches_allocations else None
            )
        except (RuntimeError, ValueError, IndexError) as error:
            raise ProfilerError(
                f"IREE cannot open {runtime.driver} device {runtime.index}: {error}"
            ) from error
        self._instance = rt.VmInstance()
        self._hal = rt.create_hal_module(self._instance, self._device)
        self._modules: dict[object, tuple[Any, Any]] = {}

    def module(self, kernel: Kernel) -> tuple[Any, Any]:
        """The module, and the context that holds its state."""
        key = kernel.module, kernel.parameters
        if key not in self._modules:
            module, needed = rt.VmModule.mmap(self._instance, str(kernel.module)), [self._hal]
            if kernel.parameters:
                scopes = dict.fromkeys(scope for scope, _ in kernel.parameters)
                providers = [
                    parameter_index(
                        *(path for own, path in kernel.parameters if own == scope)
                    ).create_provider(scope=scope)
                    for scope in scopes
                ]
                needed.append(rt.create_io_parameters_module(self._instance, *providers))
            self._modules[key] = module, rt.VmContext(self._instance, [*needed, module])
        return self._modules[key]

    def function(self, kernel: Kernel, suffix: str = "") -> Launch:
        """A call that returns once the results are complete."""
        (module, context), name = self.module(kernel), kernel.function + suffix
        function = module.lookup_function(name)
        if function is None:
            raise LookupError(f"the module has no function {name}")
        invoke, new_list = context.invoke, rt.VmVariantList

        def launch(arguments: Values) -> Values:
            results = new_list(1)
            invoke(function, arguments, results)
            return results

        return launch

    def packed(self, kernel: Kernel, operands: Values, constants: Sequence[int]) -> list[Any]:
        """What the kernel makes of the constant operands."""
        views = split(operands)[constants[0] : constants[-1] + 1]
        return split(self.function(kernel, PREPARE)(joined(views)))

    def caller(
        self, kernel: Kernel, constants: Sequence[int] = ()
    ) -> Callable[[list[Array]], list[Array]]:
        """On arrays. Those at `constants` are prepared again only when their values change."""
        if not constants:
            launch = self.function(kernel)
            return lambda arrays: self.download(launch(self.upload(arrays)))
        prepare, launch = (self.function(kernel, part) for part in (PREPARE, PREPARED))
        start, stop = constants[0], constants[-1] + 1
        kept: list[Array] = []
        ready: list[Any] = []

        def call(arrays: list[Array]) -> list[Array]:
            given = arrays[start:stop]
            if not kept or not all(map(_is_same, given, kept)):
                kept[:] = [
                    a if a.base is None and not a.flags.writeable else a.copy() for a in given
                ]
                ready[:] = split(prepare(self.upload(given)))
            before, after = (split(self.upload(part)) for part in (arrays[:start], arrays[stop:]))
            return self.download(launch(joined([*before, *ready, *after])))

        return call

    def upload(self, arrays: Sequence[Array]) -> Values:
        values = rt.VmVariantList(len(arrays))
        for array in arrays:
            values.push_ref(
                self._device.allocator.allocate_buffer_copy(
                    rt.MemoryType.DEVICE_LOCAL,
                    rt.BufferUsage.DEFAULT,
                    self._device,
                    np.require(array, requirements="C").view(f"u{array.itemsize}"),
                    _TO_HAL[array.dtype],
                )
            )
        return values

    def download(self, values: Values) -> list[Array]:
        """Copies, since a buffer must not outlive its device."""
        return [self._read(view) for view in split(values)]

    def poison(self, values: Values) -> None:
        """Spoil buffers, lest the allocator hand their answer to a kernel that writes none."""
        for view in split(values):
            commands = rt.HalCommandBuffer(self._device)
            if length := view.byte_length // 4 * 4:
                commands.fill(view.get_buffer(), _POISON, 0, length)
            commands.end()
            self._wait_for(self._device.queue_execute, commands)

    def forget(self) -> None:
        """Free the modules and cached buffers."""
        self._modules.clear()
        self._device.allocator.trim()

    def _read(self, view: Any) -> Array:
        dtype, buffer = _FROM_HAL[int(view.element_type)], view.get_buffer()
        if not self._on_host:
            source, buffer = (
                buffer,
                self._device.allocator.allocate_buffer(
                    rt.MemoryType.HOST_LOCAL
                    | rt.MemoryType.HOST_CACHED
                    | rt.MemoryType.DEVICE_VISIBLE,
                    rt.BufferUsage.TRANSFER_TARGET | rt.BufferUsage.MAPPING_SCOPED,
                    buffer.byte_length(),
                ),
            )
            self._wait_for(self._device.queue_copy, source, buffer)
        raw = buffer.map().asarray(view.shape, np.dtype(f"u{dtype.itemsize}"))
        return np.array(raw).view(dtype)

    def _wait_for(self, enqueue: Callable[..., None], *arguments: Any) -> None:
        semaphore = self._device.create_semaphore(0)
        enqueue(*arguments, wait_semaphores=[(semaphore, 0)], signal_semaphores=[(semaphore, 1)])
        semaphore.wait(1)


def _is_same(given: Array, kept: Array) -> bool:
    """An array that cannot be written to is kept itself, and needs no comparing."""
    bits = f"u{given.itemsize}"
    return given is kept or np.array_equal(given.view(bits), kept.view(bits))


def with_packed(operands: Values, packed: Sequence[Any], constants: Sequence[int]) -> Values:
    views = split(operands)
    return joined([*views[: constants[0]], *packed, *views[constants[-1] + 1 :]])


def joined(views: Sequence[Any]) -> Values:
    values = rt.VmVariantList(len(views))
    for view in views:
        values.push_ref(view)
    return values


def split(values: Values) -> list[Any]:
    return [values.get_as_object(index, rt.HalBufferView) for index in range(len(values))]


def parameter_index(*paths: Path) -> Any:
    index = rt.ParameterIndex()
    for path in paths:
        try:
            index.load(str(path), mmap=True)
        except (RuntimeError, ValueError, OSError) as error:
            problem = summary_of(error).rpartition("; ")[2]
            raise ProfilerError(
                f"{path} cannot be read as .irpa, .safetensors or .gguf parameters: {problem}"
            ) from None
    return index
