"""Calling the twin of `main` that appends to its caches in place."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from .description import IN_PLACE_STEP, DescribedInput, ModelDescription
from .elements import NUMPY_TYPES, Array, with_sign
from .inputs import checked, in_order
from .sharing import ALIGNMENT, Storage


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


class InPlaceCaches:
    """One session's caches, which stay in storage of a fixed capacity."""

    def __init__(
        self, description: ModelDescription, call: Callable[[list[Array], Storage], list[Array]]
    ) -> None:
        self._call, self._ranges, self._axes = call, description.ranges, storage_places(description)
        inputs = description.functions["main"] or []
        self._twins = description.functions[IN_PLACE_STEP] or []
        self.pairs = {inputs[place].name: self._twins[place].name for place in self._axes}
        self._inputs = [each for each in inputs if each.name not in self.pairs]
        self._names = [each.name for each in self._inputs]
        outputs = [each.name for each in description.outputs["main"]]
        self._results = {place: outputs.index(self._twins[place].name) for place in self._axes}
        elements = zip(outputs, description.results["main"], strict=True)
        self._outputs = {name: each for name, each in elements if name not in self.pairs.values()}
        # Such a dimension, as the batch, keeps its size until the caches are emptied.
        self._shared = {s for p in self._axes for s in self._twins[p].shape if isinstance(s, str)}
        self._sizes: dict[str, int] = {}
        self._storage: Storage | None = None
        self.length = 0

    def step(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """Take the other inputs, and return the other outputs. A failure leaves `length` alone."""
        sizes = dict(self._sizes) if self.length else {}
        arrays = checked(self._inputs, self._ranges, in_order(self._names, (), feed), sizes)
        storage = self._storage_for(sizes)
        *results, grown = self._call([*arrays, np.zeros(self.length, np.int8)], storage)
        self.length = int(grown)
        pairs = zip(self._outputs.items(), results, strict=True)
        return {name: with_sign(array, element) for (name, element), array in pairs}

    def _storage_for(self, sizes: Mapping[str, int]) -> Storage:
        shared = {name: sizes.get(name, self._ranges[name][0]) for name in self._shared}
        if self._storage is None or shared != self._sizes:
            arrays = {place: _zeros(self._twins[place], shared) for place in self._axes}
            self._storage, self._sizes = Storage(arrays, self._results, len(self._twins)), shared
        return self._storage


def _zeros(described: DescribedInput, sizes: Mapping[str, int]) -> Array:
    """The system gives these zeros a page of memory only when it is first written."""
    shape: Sequence[int] = [s if isinstance(s, int) else sizes[s] for s in described.shape]
    dtype = NUMPY_TYPES[described.element]
    count = prod(shape) * dtype.itemsize
    space = np.zeros(count + ALIGNMENT, np.uint8)
    start = -space.ctypes.data % ALIGNMENT
    return space[start : start + count].view(dtype).reshape(shape)
