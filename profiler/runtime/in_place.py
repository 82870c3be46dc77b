"""Keeping a session's caches in place: for the twin of `main` that appends, or as static ones."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from .description import IN_PLACE_STEP, DescribedInput, ModelDescription
from .elements import NUMPY_TYPES, Array, with_sign
from .errors import ProfilerError
from .inputs import checked, in_order
from .positions import BRANCH_FLAG, CACHE_POSITION
from .sharing import ALIGNMENT, Storage

Call = Callable[[str, list[Array], Storage | None], list[Array]]


def caches_in_place(description: ModelDescription, call: Call) -> "InPlaceCaches | None":
    """Return new storage for the caches of `main`, if the module can update any in place."""
    inputs = description.functions["main"] or []
    if twins := description.functions.get(IN_PLACE_STEP):
        pairs = enumerate(zip(inputs, twins, strict=False))
        outputs = {place: own.name for place, (past, own) in pairs if past.shape != own.shape}
        return InPlaceCaches(description, IN_PLACE_STEP, outputs, call)
    if CACHE_POSITION not in (each.name for each in inputs):
        return None
    shapes = {each.name: each.shape for each in description.outputs["main"]}
    outputs = {
        place: output
        for place, each in enumerate(inputs)
        if (output := description.state.get(each.name)) and "cache" in each.name
        if len(each.shape) == 4 and _keeps_its_shape(each.shape, shapes[output])
    }
    return InPlaceCaches(description, "main", outputs, call) if outputs else None


def _keeps_its_shape(given: Sequence[object], returned: Sequence[object] | None) -> bool:
    return returned is not None and list(given) == list(returned)


class InPlaceCaches:
    """One session's caches, which stay in storage of a fixed capacity."""

    def __init__(
        self, description: ModelDescription, function: str, caches: Mapping[int, str], call: Call
    ) -> None:
        """`caches` has the place of each among the inputs, with the name of its output."""
        self._call, self._function, self._ranges = call, function, description.ranges
        inputs, arguments = (description.functions[name] or [] for name in ("main", function))
        self.pairs = {inputs[place].name: output for place, output in caches.items()}
        self._caches, self._count = {place: arguments[place] for place in caches}, len(arguments)
        self._past_types = {place: NUMPY_TYPES[inputs[place].element] for place in caches}
        self._axes = {
            place: axis
            for place, own in self._caches.items()
            for axis, size in enumerate(inputs[place].shape)
            if size != own.shape[axis]
        }
        self._inputs = [each for each in inputs if each.name not in self.pairs]
        self._names = [each.name for each in self._inputs]
        outputs = [each.name for each in description.outputs["main"]]
        self._results = {place: outputs.index(output) for place, output in caches.items()}
        elements = zip(outputs, description.results["main"], strict=True)
        self._outputs = {name: each for name, each in elements if name not in caches.values()}
        # Such a dimension, as the batch, keeps its size until the caches are emptied.
        self._shared = {s for x in self._caches.values() for s in x.shape if isinstance(s, str)}
        self._sizes: dict[str, int] = {}
        self._storage: Storage | None = None
        self.length = 0

    def step(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """Take the other inputs, and return the other outputs. A failure leaves `length` alone."""
        sizes = dict(self._sizes) if self.length else {}
        arrays = checked(self._inputs, self._ranges, in_order(self._names, (), feed), sizes)
        storage = self._storage_for(sizes)
        if BRANCH_FLAG in self._names and not arrays[self._names.index(BRANCH_FLAG)].all():
            results = self._first_call(arrays, storage)
        elif self._function == IN_PLACE_STEP:
            arrays.append(np.zeros(self.length, np.int8))
            *results, grown = self._call(IN_PLACE_STEP, arrays, storage)
            self.length = int(grown)
        else:
            positions = arrays[self._names.index(CACHE_POSITION)]
            results = self._write_static(arrays, storage, positions)
            self.length = int(np.max(positions, initial=-1)) + 1
        pairs = zip(self._outputs.items(), results, strict=True)
        return {name: with_sign(array, element) for (name, element), array in pairs}

    def _write_static(self, arrays: list[Array], storage: Storage, positions: Array) -> list[Array]:
        """A bad index is clamped, and fails the call only after it has written. So a call that
        does anything but append to the caches keeps a copy of them."""
        room = min(each.shape[-2] for each in storage.arrays.values())
        appends = bool(((self.length <= positions) & (positions < room)).all())
        copies = {} if appends else {place: x.copy() for place, x in storage.arrays.items()}
        try:
            return self._call(self._function, arrays, storage)
        except ProfilerError:
            for place, copy in copies.items():
                storage.arrays[place][...] = copy
            raise

    def _first_call(self, arrays: list[Array], storage: Storage) -> list[Array]:
        """Call a merged decoder's branch that has no past, and store the caches that it makes."""
        for place, axis in self._axes.items():
            arrays.insert(
                place, storage.arrays[place].take([], axis).astype(self._past_types[place])
            )
        results = self._call("main", arrays, None)
        for place, axis in self._axes.items():
            self.length = (made := results[self._results[place]]).shape[axis]
            storage.arrays[place][(*[slice(None)] * axis, slice(self.length))] = made
        return [each for place, each in enumerate(results) if place not in self._results.values()]

    def rewind(self, length: int) -> None:
        self.length = length
        if self._function != IN_PLACE_STEP:  # A static cache is read whole.
            self._storage = None

    def _storage_for(self, sizes: Mapping[str, int]) -> Storage:
        shared = {name: sizes.get(name, self._ranges[name][0]) for name in self._shared}
        if self._storage is None or shared != self._sizes:
            arrays = {place: _zeros(each, shared) for place, each in self._caches.items()}
            self._storage, self._sizes = Storage(arrays, self._results, self._count), shared
        return self._storage


def _zeros(described: DescribedInput, sizes: Mapping[str, int]) -> Array:
    """The system gives these zeros a page of memory only when it is first written."""
    shape: Sequence[int] = [s if isinstance(s, int) else sizes[s] for s in described.shape]
    dtype = NUMPY_TYPES[described.element]
    count = prod(shape) * dtype.itemsize
    space = np.zeros(count + ALIGNMENT, np.uint8)
    start = -space.ctypes.data % ALIGNMENT
    return space[start : start + count].view(dtype).reshape(shape)
