"""Showing IREE a span of memory through DLPack, so that releasing it never calls into Python.

IREE's workers may release an input after the call has returned. With `import_host_allocation` that
takes the GIL, which deadlocks with any call that waits for them and holds it, such as a teardown.
"""

import ctypes
from typing import Any

from .forking import never_free

_CPU, _UNSIGNED = 1, 1
_CAPSULE_NAME = b"dltensor"
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


class Capsules:
    """Each capsule must be used before the next is made, and keeps no memory alive."""

    def __init__(self) -> None:
        self._size = ctypes.c_int64()
        self._tensor = _ManagedTensor(
            None, (_CPU, 0), 1, _UNSIGNED, 8, 1, ctypes.pointer(self._size)
        )
        never_free(self._tensor)  # IREE reads its empty deleter at each release, however late.

    def of(self, start: int, stop: int) -> Any:
        self._tensor.data, self._size.value = start, stop - start
        return _new_capsule(ctypes.addressof(self._tensor), _CAPSULE_NAME, None)
