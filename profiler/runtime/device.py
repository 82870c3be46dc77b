"""One device of IREE's runtime: loading modules on it, and moving arrays to and from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np

from .description import ModuleFiles
from .elements import NUMPY_TYPES, Array
from .errors import ProfilerError, summary_of
from .options import DeviceOptions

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

Values = Any
"""Values are IREE's list of buffers on the device."""
Launch = Callable[[Values], Values]


@dataclass(frozen=True)
class Context:
    """A module that is loaded on a device, with its state."""

    module: Any
    state: Any

    def function(self, name: str) -> Launch:
        """Return a callable that runs the function and waits for its results."""
        function = self.module.lookup_function(name)
        if function is None:
            raise LookupError(f"the module has no function {name}")
        invoke, new_list = self.state.invoke, rt.VmVariantList

        def launch(arguments: Values) -> Values:
            results = new_list(1)
            invoke(function, arguments, results)
            return results

        return launch


class Device:
    def __init__(self, options: DeviceOptions) -> None:
        rt._binding.disable_leak_checker()
        self._on_host = options.is_cpu
        try:
            if options.flags:
                rt.flags.parse_flags(*options.flags)
            driver = rt.get_driver(options.driver)
            info = driver.query_available_devices()[options.index]
            self._device = driver.create_device(
                info, allocators=["caching"] if options.caches_allocations else None
            )
        except (RuntimeError, ValueError, IndexError) as error:
            raise ProfilerError(
                f"IREE cannot open {options.driver} device {options.index}: {error}"
            ) from error
        self._instance = rt.VmInstance()
        self._hal = rt.create_hal_module(self._instance, self._device)

    def load(self, files: ModuleFiles) -> Context:
        module, needed = rt.VmModule.mmap(self._instance, str(files.module)), [self._hal]
        if files.parameters:
            providers = [
                parameter_index(
                    *(path for own, path in files.parameters if own == scope)
                ).create_provider(scope=scope)
                for scope in dict.fromkeys(scope for scope, _ in files.parameters)
            ]
            needed.append(rt.create_io_parameters_module(self._instance, *providers))
        return Context(module, rt.VmContext(self._instance, [*needed, module]))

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
        """Copy results into arrays, since a buffer must not outlive its device."""
        return [self._read(view) for view in split(values)]

    def trim(self) -> None:
        """Free the buffers that the allocator has cached."""
        self._device.allocator.trim()

    def _read(self, view: Any) -> Array:
        dtype, buffer = _FROM_HAL[int(view.element_type)], view.get_buffer()
        if not self._on_host:
            source = buffer
            buffer = self._device.allocator.allocate_buffer(
                rt.MemoryType.HOST_LOCAL | rt.MemoryType.HOST_CACHED | rt.MemoryType.DEVICE_VISIBLE,
                rt.BufferUsage.TRANSFER_TARGET | rt.BufferUsage.MAPPING_SCOPED,
                source.byte_length(),
            )
            self._wait_for(self._device.queue_copy, source, buffer)
        raw = buffer.map().asarray(view.shape, np.dtype(f"u{dtype.itemsize}"))
        return np.array(raw).view(dtype)

    def _wait_for(self, enqueue: Callable[..., None], *arguments: Any) -> None:
        semaphore = self._device.create_semaphore(0)
        enqueue(*arguments, wait_semaphores=[(semaphore, 0)], signal_semaphores=[(semaphore, 1)])
        semaphore.wait(1)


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
