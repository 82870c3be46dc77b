"""Bounding IREE's caching allocator, which keeps a buffer of every size that it was asked for."""

from collections.abc import Hashable
from typing import Any

# A cache smaller than this is not worth the page faults that refilling it would cost.
_ALWAYS_KEPT_BYTES = 4 << 20
# These shares of the largest call's memory may stay cached before a call. One with known shapes
# reuses its buffers, unless their sizes depend on its values. One with new shapes adds its own.
_SHARE_FOR_KNOWN_SHAPES, _SHARE_FOR_NEW_SHAPES = 2, 0.25


class CacheLimit:
    """The cache is emptied as needed to keep it in proportion to the largest call."""

    def __init__(self, allocator: Any) -> None:
        self._allocator = allocator
        self._cached_shapes: set[Hashable] = set()
        self._largest_call = 0
        self._before_call = self._after_trim = self._allocated()

    def before_call(self, shapes: Hashable) -> None:
        self._before_call = self._allocated()
        share = _SHARE_FOR_KNOWN_SHAPES if shapes in self._cached_shapes else _SHARE_FOR_NEW_SHAPES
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
