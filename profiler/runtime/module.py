"""A compiled module that any number of threads may call on arrays, in this process."""

import re
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from .device import BufferList, Device, Driver, MappedModule, to_buffer_list, views_of
from .elements import Array
from .errors import ProfilerError, RefusedCallError, summary_of
from .folder import ModuleFiles
from .forking import never_free, watch_forks
from .limits import usable_cpu_count
from .memory import CacheLimit
from .options import DeviceOptions, without_preempting
from .sharing import Storage, import_arrays, wrap_results

# IREE puts the text of a failed assertion between its status and a stack trace.
_ASSERTION = re.compile(r"FAILED_PRECONDITION; (.*?)(?:; \n|; $|$)", re.DOTALL)
_FAILED_CALLS_KEPT = 8


@dataclass(frozen=True)
class Traits:
    """Traits say what a module is known to do. The defaults are safe for any module."""

    has_state: bool | None = None
    read_only_inputs: Mapping[str, Sequence[int]] = field(default_factory=dict)

    @property
    def is_pure(self) -> bool:
        return self.has_state is False


def lost_state_error() -> ProfilerError:
    return ProfilerError(
        "the state that this model may have was lost with the threads or the process that held "
        "it. Load it again."
    )


class _Instance:
    """An instance is a device with the module loaded on it. One thread uses it at a time."""

    def __init__(self, driver: Driver, module: MappedModule, traits: Traits) -> None:
        device = Device(driver)
        self._context = device.load(module)
        self._limit = CacheLimit(device.allocator)
        self._device = device
        self._unfinished_inputs = deque[object](maxlen=_FAILED_CALLS_KEPT)
        # A module with state could keep an input's buffer, or later change a result's.
        self._shares_results = driver.options.is_cpu and traits.is_pure
        self._traits = traits if self._shares_results else Traits()
        watch_forks(self)

    def call(self, function: str, arrays: list[Array], storage: Storage | None) -> list[Array]:
        device = self._device
        self._limit.before_call((function, *(array.shape for array in arrays)))
        try:
            read_only = self._traits.read_only_inputs.get(function, ())
            views, spans = import_arrays(
                device, arrays, storage.others(read_only) if storage else read_only
            )
            arguments = to_buffer_list(storage.among(device, views) if storage else views)
            results = self._invoke(function, arguments, [storage, *(arrays[p] for p in spans)])
            views = storage.other_results(results) if storage else views_of(results)
            if self._shares_results:
                held = storage.spans if storage and views else []
                return wrap_results(device, views, [*spans.values(), *held])
            return device.download(to_buffer_list(views))
        finally:
            self._limit.after_call()

    def _invoke(self, function: str, arguments: BufferList, imported: object) -> BufferList:
        """A call that fails midway may leave work running, so its inputs are kept a while."""
        self._unfinished_inputs.append(imported)
        results = self._context.function(function)(arguments)
        self._unfinished_inputs.clear()
        return results

    def after_fork(self) -> None:
        never_free(self)


class Module:
    """Calls that overlap each get an instance of their own, and all instances share the weights.

    A module that may have state has a single instance, so its calls take turns.
    """

    def __init__(self, files: ModuleFiles, options: DeviceOptions, traits: Traits) -> None:
        self._options, self._traits, self.is_on_cpu = options, traits, options.is_cpu
        # Allow at least two instances, so that a short call need not wait for a long one.
        self._most_instances = max(2, usable_cpu_count()) if traits.is_pure else 1
        self._free_instances = threading.Semaphore(self._most_instances)
        self._creating = threading.Lock()
        self._was_called = self._lost_state = False
        self._idle: list[_Instance] = []
        self._driver: Driver | None = None
        self._module = MappedModule(files)
        self._idle.append(self._new_instance())
        watch_forks(self)

    def call(
        self, function: str, arrays: list[Array], storage: Storage | None = None
    ) -> list[Array]:
        """The arguments and the results that are in `storage` are left out of the lists."""
        if self._lost_state:
            raise lost_state_error()
        with self._free_instances:
            try:
                instance = self._idle.pop()
            except IndexError:
                instance = self._new_instance()
            self._was_called = True
            try:
                with without_preempting(self._options.driver):
                    return instance.call(function, arrays, storage)
            except (RuntimeError, ValueError, LookupError) as error:
                if assertion := _ASSERTION.search(str(error)):
                    raise RefusedCallError(f"{assertion[1].strip()}.") from None
                raise ProfilerError(summary_of(error)) from None
            finally:
                self._idle.append(instance)

    def after_fork(self) -> None:
        self._free_instances = threading.Semaphore(self._most_instances)
        self._creating = threading.Lock()
        self._driver = None
        if self._options.driver != "local-sync":  # Only that driver needs no threads to run.
            self._idle = []
        self._lost_state = not self._traits.is_pure and self._was_called and not self._idle

    def _new_instance(self) -> _Instance:
        with self._creating:
            self._driver = self._driver or Driver(self._options)
            try:
                return _Instance(self._driver, self._module, self._traits)
            except (RuntimeError, ValueError, LookupError) as error:
                raise ProfilerError(
                    f"IREE cannot load {self._module.path}, which may be damaged or lack its "
                    f"weights: {summary_of(error)}"
                ) from None
