"""One device of IREE's runtime: loading modules on it, and moving arrays to and from it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np

from .elements import NUMPY_TYPES, Array
from .errors import ProfilerError, summary_of
from .files import mapped
from .folder import ModuleFiles
from .forking import never_free, watch_forks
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
_DEVICE_LOCAL, _DEFAULT_USAGE = rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT

BufferList = Any
"""A BufferList is IREE's list of a call's arguments or results, which are on the device."""
Launch = Callable[[BufferList], BufferList]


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

        def launch(arguments: BufferList) -> BufferList:
            results = new_list(1)
            invoke(function, arguments, results)
            return results

        return launch


class MappedModule:
    """A module's files are mapped for reading, so nothing needs their paths afterwards."""

    def __init__(self, files: ModuleFiles) -> None:
        self.path, self.code = files.module, mapped(files.module)
        self.parameters = {
            scope: parameter_index(*(path for own, path in files.parameters if own == scope))
            for scope in dict.fromkeys(scope for scope, _ in files.parameters)
        }
        files.check_contents()  # This comes last, so that a file replaced meanwhile is noticed.


class Driver:
    """A driver owns the worker threads of a CPU, which all of its devices share."""

    def __init__(self, options: DeviceOptions) -> None:
        rt._binding.disable_leak_checker()
        self.options = options
        with _opening(options), _FLAGS.lock:
            if options.flags:
                rt.flags.parse_flags(*options.flags)
            # `get_driver` would return a cached one, with the thread count of the first caller.
            self._driver = rt._binding.create_hal_driver(options.driver)
        watch_forks(self)

    def create_device(self) -> Any:
        allocators = ["caching"] if self.options.caches_allocations else None
        with _opening(self.options):
            info = self._driver.query_available_devices()[self.options.index]
            return self._driver.create_device(info, allocators=allocators)

    def after_fork(self) -> None:
        never_free(self)


class _GlobalFlags:
    """IREE's flags belong to the whole process, so one driver is made at a time."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        watch_forks(self)

    def after_fork(self) -> None:
        self.lock = threading.Lock()


_FLAGS = _GlobalFlags()


@contextmanager
def _opening(options: DeviceOptions) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, IndexError) as error:
        raise ProfilerError(
            f"IREE cannot open {options.driver} device {options.index}: {error}"
        ) from error


class Device:
    def __init__(self, driver: Driver) -> None:
        self._on_host = driver.options.is_cpu
        self._device = driver.create_device()
        self._instance = rt.VmInstance()
        self._hal = rt.create_hal_module(self._instance, self._device)
        self._driver = driver
        # A worker may release a module's constants after a call has returned. If it freed the
        # module it would need the GIL, which the device's teardown holds while it waits for that
        # worker. Attributes are freed in order, so these outlive the device.
        self._loaded: list[object] = []
        watch_forks(self)

    @property
    def allocator(self) -> Any:
        return self._device.allocator

    def after_fork(self) -> None:
        never_free(self)

    def load(self, source: MappedModule) -> Context:
        """Load a module, and run its initializers."""
        needed = [self._hal]
        if source.parameters:
            providers = [index.create_provider(scope=s) for s, index in source.parameters.items()]
            needed.append(rt.create_io_parameters_module(self._instance, *providers))
        module = rt.VmModule.wrap_buffer(self._instance, source.code)
        self._loaded += module, source
        return Context(module, rt.VmContext(self._instance, [*needed, module]))

    def upload(self, arrays: Sequence[Array]) -> BufferList:
        return to_buffer_list(list(map(self.copy_of, arrays)))

    def copy_of(self, array: Array) -> Any:
        return self.allocator.allocate_buffer_copy(
            _DEVICE_LOCAL,
            _DEFAULT_USAGE,
            self._device,
            np.require(array, requirements="C").view(f"u{array.itemsize}"),
            hal_type(array),
        )

    def download(self, values: BufferList) -> list[Array]:
        """Copy results into arrays, since a buffer must not outlive its device."""
        return [self._read(view) for view in views_of(values)]

    def _read(self, view: Any) -> Array:
        dtype, buffer = numpy_type(view), view.get_buffer()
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


def hal_type(array: Array) -> Any:
    if array.dtype not in _TO_HAL:
        raise ValueError(f"IREE takes no array of {array.dtype}")
    return _TO_HAL[array.dtype]


def numpy_type(view: Any) -> np.dtype[Any]:
    return _FROM_HAL[int(view.element_type)]


def to_buffer_list(views: Sequence[Any]) -> BufferList:
    values = rt.VmVariantList(len(views))
    for view in views:
        values.push_ref(view)
    return values


def views_of(values: BufferList) -> list[Any]:
    return [values.get_as_object(index, rt.HalBufferView) for index in range(len(values))]


def parameter_index(*paths: Path) -> Any:
    index = rt.ParameterIndex()
    for path in paths:
        try:
            index.load(str(path), mmap=True)
        except (RuntimeError, ValueError, IndexError, OSError) as error:
            problem = summary_of(error).rpartition("; ")[2]
            raise ProfilerError(
                f"{path} cannot be read as .irpa, .safetensors or .gguf parameters: {problem}"
            ) from None
    return index
