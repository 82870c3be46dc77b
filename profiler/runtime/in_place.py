"""Calling the twin of `main` that appends to its caches in place, as if it were `main`."""

from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import numpy as np

from .description import IN_PLACE_STEP, ModelDescription
from .elements import Array
from .inputs import checked, in_order
from .sharing import ALIGNMENT


def storage_places(description: ModelDescription) -> dict[int, int]:
    """Return the place of each input that the twin takes as storage, with its growing axis."""
    pairs = zip(
        description.functions["main"] or (),
        description.functions.get(IN_PLACE_STEP) or (),
        strict=False,
    )
    return {
        place: axis
        for place, (past, storage) in enumerate(pairs)
        for axis, size in enumerate(past.shape)
        if size != storage.shape[axis]
    }


class InPlaceStep:
    """One session's storage. The caches that it returns are views, which its next call extends."""

    def __init__(
        self, description: ModelDescription, call: Callable[[list[Array]], list[Array]]
    ) -> None:
        self._call, self._ranges, self._axes = call, description.ranges, storage_places(description)
        self._inputs = description.functions["main"] or []
        self._twins = description.functions[IN_PLACE_STEP] or []
        self._outputs = [each.name for each in description.outputs["main"]]
        self._storage: dict[int, Array] = {}

    @property
    def pairs(self) -> dict[str, str]:
        return {self._inputs[place].name: self._twins[place].name for place in self._axes}

    def __call__(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        given = in_order([each.name for each in self._inputs], (), feed)
        arrays, length = checked(self._inputs, self._ranges, given), 0
        for place, axis in self._axes.items():
            length = arrays[place].shape[axis]
            arrays[place] = self._storage_of(place, arrays[place])
        *results, grown = self._call([*arrays, np.zeros(length, np.int8)])
        outputs = dict(zip(self._outputs, results, strict=True))
        for place, axis in self._axes.items():
            name, storage = self._twins[place].name, arrays[place]
            used = (*[slice(None)] * axis, slice(int(grown)))
            if outputs[name].ctypes.data != storage.ctypes.data:  # IREE chose to copy it.
                storage[used] = outputs[name][used]
            outputs[name] = storage[used]
        return outputs

    def _storage_of(self, place: int, past: Array) -> Array:
        """A session passes an empty cache, or else the start of the storage that it was given."""
        if past.size:
            return self._storage[place]
        axis, shape = self._axes[place], list(past.shape)
        shape[axis] = int(self._twins[place].shape[axis])
        # The system gives these zeros a page of memory only when it is first written.
        count = prod(shape) * past.itemsize
        space = np.zeros(count + ALIGNMENT, np.uint8)
        start = -space.ctypes.data % ALIGNMENT
        self._storage[place] = space[start : start + count].view(past.dtype).reshape(shape)
        return self._storage[place]
