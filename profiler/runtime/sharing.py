"""Passing arrays to and from a CPU device without copying them."""

import os
from collections.abc import Container, Sequence
from typing import Any

import iree.runtime as rt
import numpy as np

from .device import BufferList, Device, hal_type, numpy_type, to_buffer_list, views_of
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


class _ResultBuffer:
    """A result's buffer must not outlive its device, so the two are kept together."""

    def __init__(self, mapping: Array, device: Device) -> None:
        self._mapping, self._device, self._process = mapping, device, os.getpid()

    def __del__(self, getpid: Any = os.getpid, leak: Any = never_free) -> None:
        # The defaults are bound early, since a module's globals may be gone at exit.
        if self._process != getpid():
            leak(self._mapping)
        del self._mapping


def import_arrays(
    device: Device, arrays: Sequence[Array], places: Container[int]
) -> tuple[BufferList, dict[int, Span]]:
    """Wrap the arrays at `places` without copying where that is possible, and copy the others.

    Return the arguments, and the wrapped spans by place. The arrays must outlive the call.
    """
    views, spans = [], {}
    for place, array in enumerate(arrays):
        span, is_dense = _span(array), array.size and array.flags.c_contiguous
        if place not in places or span[0] % ALIGNMENT or not is_dense:
            views.append(device.copy_of(array))
            continue
        memory = np.asarray(_Bytes(span, array))  # IREE asks for a writable buffer.
        buffer = device.allocator.import_host_allocation(memory, _MEMORY_TYPE, _USAGE)
        views.append(rt.HalBufferView(buffer, array.shape, hal_type(array)))
        spans[place] = span
    return to_buffer_list(views), spans


def wrap_results(device: Device, results: BufferList, imported: Sequence[Span]) -> list[Array]:
    """Wrap results as arrays. One that shares memory with an input or another result is copied."""
    arrays, spans = [], []
    for view in views_of(results):
        mapping = view.map().asarray([view.byte_length], _BYTE)
        spans.append(span := _span(mapping))
        memory = np.asarray(_Bytes(span, _ResultBuffer(mapping, device)))
        arrays.append(memory.view(numpy_type(view)).reshape(view.shape))
    for place in _overlapping([*spans, *imported]):
        if place < len(arrays):
            arrays[place] = arrays[place].copy()
    return arrays


def _span(array: Array) -> Span:
    start = array.ctypes.data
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
