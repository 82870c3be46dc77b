"""The process that runs kernels, so that a crash or a hang costs only itself."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from statistics import geometric_mean
from typing import Any

import numpy as np

from ..core.arithmetic import ceil_div
from ..core.arrays import Array
from ..core.program import PREPARED
from ..core.target import Runtime
from ..operations.cases import Case
from ..runtime.device import BufferList, Launch, to_buffer_list, views_of
from ..runtime.options import without_preempting
from .device import KernelDevice, with_packed
from .kernel import HostRival, Kernel, Rival
from .pinning import pin, spread_library_threads
from .verify import Workload, calls_of, mismatch

_MAX_COLD_COPIES = 1024
# OpenBLAS's threads spin for a while after a call, and would slow whatever is timed next.
_BLAS_SETTLE_SECONDS = 0.005


class Worker:
    """Holds one workload at a time. The runner calls the public methods by name."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        pin(runtime.cpus)
        self._device = KernelDevice(runtime)
        self._place_threads()
        self._cases: list[tuple[Case, BufferList]] = []
        self._operands: list[list[BufferList]] = []
        """For each size, copies that are taken in turn."""
        self._size_seconds: list[float] = []
        self._host_rivals: dict[HostRival, Callable[[], object]] = {}
        self._prepared: dict[str, list[list[BufferList]]] = {}
        self._callers: dict[object, Callable[[list[Array]], list[Array]]] = {}
        self._turn = 0
        self._evicts = False

    def load(self, workload: Workload, cold: bool) -> None:
        self._workload, self._cases, self._operands, self._host_rivals = workload, [], [], {}
        self._prepared, self._callers = {}, {}
        gc.collect()
        self._device.forget()
        with self._unpinned():
            inputs, *_ = calls = calls_of(workload)
        # A GPU's timing repeats each dispatch, so there weights cannot be kept cold by themselves.
        rotated = range(len(inputs)) if cold else workload.weights() if self._runtime.cpus else ()
        size = sum(inputs[index].nbytes for index in rotated)
        copies = 1 + ceil_div(2 * self._runtime.last_cache_bytes, size) if size else 1
        self._evicts, self._turn = copies > _MAX_COLD_COPIES, 0
        self._size_seconds = [0.0] * len(calls)
        weights, copies = list(workload.weights()), min(copies, _MAX_COLD_COPIES)
        for arrays in calls:
            own, first = views_of(self._device.upload(arrays)), self._operands[:1]
            self._operands.append([])
            for copy in range(copies):
                for index in rotated:
                    if first and index in weights:
                        own[index] = views_of(first[0][copy])[index]
                    elif copy:
                        (own[index],) = views_of(self._device.upload([arrays[index]]))
                self._operands[-1].append(to_buffer_list(own))

    def load_module(self, kernel: Kernel) -> None:
        self._device.module(kernel)

    def prepare_cases(self) -> None:
        if self._cases:
            return
        uploaded: dict[int, Any] = {}  # Cases may share their weights.
        for case in self._workload.cases():
            for array in () if case.is_consumed else case.inputs:
                if id(array) not in uploaded:
                    (uploaded[id(array)],) = views_of(self._device.upload([array]))
            kept = (
                None if case.is_consumed else to_buffer_list([uploaded[id(a)] for a in case.inputs])
            )
            self._cases.append((case, kept))

    def verify(self, kernel: Rival) -> str:
        if not isinstance(kernel, Kernel):  # It has the inputs of the first case.
            return mismatch(self._cases[0][0], list(self._host_call(kernel)()))
        launch = self._timed_function(kernel)
        for case, kept in self._cases:
            operands = self._device.upload(case.inputs) if case.is_consumed else kept
            results = launch(self._with_packed(kernel, operands))
            outputs = self._device.download(results)
            self._device.poison(results)
            del results  # So that the next launch is handed the poisoned buffer.
            tolerance = case.tolerance + kernel.error_bound * case.sum_size
            if problem := mismatch(replace(case, tolerance=tolerance), outputs):
                return problem
        return ""

    def call(self, kernel: Kernel, arrays: list[Array], constants: tuple[int, ...]) -> list[Array]:
        if (kernel, constants) not in self._callers:
            self._callers[kernel, constants] = self._device.caller(kernel, constants)
        return self._callers[kernel, constants](arrays)

    def sample(self, rival: Rival, launches: int, warm_up: bool) -> float:
        """The mean seconds of a launch."""
        if not isinstance(rival, Kernel):
            seconds = _time(self._host_call(rival), launches, warm_up)
            if len(self._runtime.cpus) > 1:
                time.sleep(_BLAS_SETTLE_SECONDS)
            return seconds / int(getattr(rival, "repeats", 1))
        launch = self._timed_function(rival)
        if rival.preparation not in self._prepared:
            self._prepared[rival.preparation] = self._all_packed(rival)
        with without_preempting(self._runtime.driver):
            for size, copies in enumerate(self._prepared[rival.preparation]):
                count = self._launches_of_size(size, launches)
                self._size_seconds[size] = (
                    self._time_cold(launch, copies, count)
                    if len(copies) > 1
                    else _time(partial(launch, copies[0]), count, warm_up)
                ) / rival.repeats
        return geometric_mean(self._size_seconds)

    def size_seconds(self) -> list[float]:
        """What each size took in the last sample."""
        return self._size_seconds

    def _launches_of_size(self, size: int, launches: int) -> int:
        """The sizes share a sample's time equally."""
        known = self._size_seconds
        if len(known) == 1 or not all(known):
            return launches
        return max(1, round(launches * geometric_mean(known) / known[size] / len(known)))

    def _all_packed(self, kernel: Kernel) -> list[list[BufferList]]:
        """The sizes share their packed weights."""
        if not kernel.preparation:
            return self._operands
        places, first = self._workload.weights(), self._operands[0]
        packed = [self._device.packed(kernel, operands, places) for operands in first]
        return [
            [with_packed(*pair, places) for pair in zip(copies, packed, strict=True)]
            for copies in self._operands
        ]

    def _timed_function(self, kernel: Kernel) -> Launch:
        return self._device.function(kernel, PREPARED if kernel.preparation else "")

    def _with_packed(self, kernel: Kernel, operands: BufferList) -> BufferList:
        """The operands as the timed function takes them."""
        if not kernel.preparation:
            return operands
        places = self._workload.weights()
        return with_packed(operands, self._device.packed(kernel, operands, places), places)

    def _host_call(self, rival: HostRival) -> Callable[[], Any]:
        if rival not in self._host_rivals:
            with self._unpinned():
                self._host_rivals[rival] = rival.prepare(self._workload)
                self._host_rivals[rival]()
        return self._host_rivals[rival]

    @contextmanager
    def _unpinned(self) -> Iterator[None]:
        """A library sizes its thread pool by the cores that it may use when it starts."""
        pin(self._runtime.cpus)
        yield
        self._place_threads()

    def _place_threads(self) -> None:
        spread_library_threads(self._runtime.cpus[:-1])
        pin(self._runtime.cpus[-1:])

    def _time_cold(self, launch: Launch, copies: list[BufferList], launches: int) -> float:
        total = 0.0
        for _ in range(launches):
            if self._evicts and self._turn == 0:
                # All the copies of such small operands fit in the cache, so push them out.
                np.ones(2 * self._runtime.last_cache_bytes, np.uint8).sum()
            total += _time(partial(launch, copies[self._turn]), 1, warm_up=False)
            self._turn = (self._turn + 1) % len(copies)
        return total / launches


def _time(call: Callable[[], object], launches: int, warm_up: bool) -> float:
    if warm_up:
        call()
    start = time.perf_counter()
    for _ in range(launches):
        call()
    return (time.perf_counter() - start) / launches


_workers: list[Worker] = []


def perform(method: str, *arguments: Any) -> Any:
    """The first call makes this process's worker, and later ones go to its methods."""
    if _workers:
        return getattr(_workers[0], method)(*arguments)
    gc.disable()  # A collection must not land inside a sample.
    _workers.append(Worker(*arguments))
    return None
