"""Keeping large arrays that are only read in temporary files, whose pages the system may drop."""

import mmap
import tempfile
from typing import IO

import numpy as np

from ..core.arrays import Array

_SMALLEST, _FILE_BYTES = 1 << 20, 1 << 28


class Spill:
    """Arrays share files, since each mapping holds a descriptor."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._mapped: Array = np.zeros(0, np.uint8)
        self._used = 0

    def kept(self, array: Array) -> Array:
        """Return an equal array, which is contiguous and may be read-only."""
        array = np.require(array, requirements="C")
        if array.nbytes < _SMALLEST:
            return array
        if self._file is None or self._used + array.nbytes > self._mapped.size:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            size = self._file.truncate(max(_FILE_BYTES, array.nbytes))
            memory = mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ)
            self._mapped, self._used = np.frombuffer(memory, np.uint8), 0
        # A full disk fails a write with an error, where it would kill one through the mapping.
        self._file.seek(start := self._used)
        self._file.write(array.reshape(-1).view(np.uint8).data)
        self._file.flush()
        self._used += -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        return self._mapped[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
