"""Passing arrays to and from a CPU device without copying them."""

import os
from collections.abc import Container, Mapping, Sequence
from typing import Any

import iree.runtime as rt
import numpy as np

from .device import BufferList, Device, hal_type, numpy_type, views_of
from .elements import Array
from .forking import never_free

ALIGNMENT = 64
"""IREE's kernels assume that every buffer starts at a multiple of this."""
_MEMORY_TYPE = int(rt.MemoryType.DEVICE_LOCAL | rt.MemoryType.HOST_VISIBLE)
_USAGE = int(rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING)
_BYTE = np.dtype(np.uint8)
Span = tuple[int, int]
"""A span of memory is its first address and the one after its last."""


class _Bytes:
    """Numpy sees a span as writable bytes through this object, which keeps its owner alive."""

    def __init__(self, span: Span, owner: object) -> None:
        start, stop = span
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (stop - start,),
            "data": (start, False),
        }
        self._owner = owner


class _DeviceBuffers:
    """A buffer must not outlive its device, so the two are kept together."""

    def __init__(self, buffers: Any, device: Device) -> None:
        self.buffers, self._device, self._process = buffers, device, os.getpid()

    def __del__(self, getpid: Any = os.getpid, leak: Any = never_free) -> None:
        # The defaults are bound early, since a module's globals may be gone at exit.
        if self._process != getpid():
            leak(self.buffers)
        del self.buffers


class Storage:
    """Aligned arrays that a function updates and returns. Each device wraps them only once."""

    def __init__(self, arrays: Mapping[int, Array], results: Mapping[int, int], count: int) -> None:
        """`arrays` are by place among `count` arguments. `results` has where each returns."""
        self.arrays = dict(sorted(arrays.items()))
        self.spans = list(map(_span, self.arrays.values()))
        self._returned = {results[place]: array for place, array in arrays.items()}
        self._other_places = [place for place in range(count) if place not in arrays]
        self._result_places: list[int] = []
        self._views: dict[Device, _DeviceBuffers] = {}
        self._is_updated_in_place = False

    def others(self, places: Container[int]) -> list[int]:
        """Number some of the function's arguments as if those in storage were not there."""
        return [number for number, place in enumerate(self._other_places) if place in places]

    def among(self, device: Device, others: Sequence[Any]) -> list[Any]:
        """Return all of a call's arguments."""
        if device not in self._views:
            wrapped = [None] * (len(self.arrays) + len(others))
            for place, array in self.arrays.items():
                wrapped[place] = _wrapped(device, array).ref
            self._views[device] = _DeviceBuffers(wrapped, device)
        views = list(self._views[device].buffers)
        for place, view in zip(self._other_places, others, strict=True):
            views[place] = view
        return views

    def other_results(self, results: BufferList) -> list[Any]:
        """Whether IREE copies an argument is decided when it compiles, so one look tells."""
        if not self._is_updated_in_place:
            views, copies = views_of(results), 0
            for place, array in self._returned.items():
                returned = views[place].map().asarray([array.nbytes], _BYTE)
                if _span(returned) != _span(array):
                    array.reshape(-1).view(_BYTE)[:] = returned
                    copies += 1
            self._is_updated_in_place = not copies
            self._result_places = [p for p in range(len(views)) if p not in self._returned]
        return [results.get_as_object(place, rt.HalBufferView) for place in self._result_places]


def import_arrays(
    device: Device, arrays: Sequence[Array], places: Container[int]
) -> tuple[list[Any], dict[int, Span]]:
    """Wrap the arrays at `places` without copying where that is possible, and copy the others.

    Return the arguments, and the wrapped spans by place. The arrays must outlive the call.
    """
    views, spans = [], {}
    for place, array in enumerate(arrays):
        span, is_dense = _span(array), array.size and array.flags.c_contiguous
        if place not in places or span[0] % ALIGNMENT or not is_dense:
            views.append(device.copy_of(array))
            continue
        views.append(_wrapped(device, array))
        spans[place] = span
    return views, spans


def _wrapped(device: Device, array: Array) -> Any:
    memory = np.asarray(_Bytes(_span(array), array))  # IREE asks for a writable buffer.
    buffer = device.allocator.import_host_allocation(memory, _MEMORY_TYPE, _USAGE)
    return rt.HalBufferView(buffer, array.shape, hal_type(array))


def wrap_results(device: Device, views: Sequence[Any], imported: Sequence[Span]) -> list[Array]:
    """Wrap results as arrays. One that shares memory with an input or another result is copied."""
    arrays, spans = [], []
    for view in views:
        mapping = view.map().asarray([view.byte_length], _BYTE)
        spans.append(span := _span(mapping))
        memory = np.asarray(_Bytes(span, _DeviceBuffers(mapping, device)))
        arrays.append(memory.view(numpy_type(view)).reshape(view.shape))
    for place in _overlapping([*spans, *imported]):
        if place < len(arrays):
            arrays[place] = arrays[place].copy()
    return arrays


def _span(array: Array) -> Span:
    start = array.__array_interface__["data"][0]
    return start, start + array.nbytes


def _overlapping(spans: Sequence[Span]) -> set[int]:
    """Find the spans that overlap another, by their places in the list."""
    found: set[int] = set()
    furthest, furthest_place = 0, 0
    for place in sorted(range(len(spans)), key=spans.__getitem__):
        start, stop = spans[place]
        if start < furthest:
            found |= {place, furthest_place}
        if stop > furthest:
            furthest, furthest_place = stop, place
    return found
