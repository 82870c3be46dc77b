"""Bounding IREE's caching allocator, which keeps a buffer of every size that it was asked for."""

from collections.abc import Hashable
from typing import Any

# A cache smaller than this is not worth the page faults that refilling it would cost.
_ALWAYS_KEPT_BYTES = 4 << 20


class CacheLimit:
    """This empties the cache as needed to keep it in proportion to the largest call."""

    def __init__(self, allocator: Any) -> None:
        self._allocator = allocator
        self._cached_shapes: set[Hashable] = set()
        self._largest_call = 0
        self._before_call = self._after_trim = self._allocated()

    def before_call(self, shapes: Hashable) -> None:
        self._before_call = self._allocated()
        # Known shapes reuse their buffers, unless the sizes of those depend on the inputs' values.
        share = 2 if shapes in self._cached_shapes else 0.25
        cached = self._before_call - self._after_trim
        if cached > max(share * self._largest_call, _ALWAYS_KEPT_BYTES):
            self._allocator.trim()
            self._cached_shapes.clear()
            self._before_call = self._after_trim = self._allocated()
        self._cached_shapes.add(shapes)

    def after_call(self) -> None:
        self._largest_call = max(self._largest_call, self._allocated() - self._before_call)

    def _allocated(self) -> int:
        """Count the bytes that are cached or in use, as weights or as results."""
        counts = self._allocator.statistics
        allocated = counts["device_bytes_allocated"] + counts["host_bytes_allocated"]
        return int(allocated - counts["device_bytes_freed"] - counts["host_bytes_freed"])
