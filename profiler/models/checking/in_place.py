"""Checking the twin of `main` that keeps its caches in place against what `main` must give."""

from dataclasses import replace

import numpy as np

from ...core.arrays import NUMPY_TYPES, Array
from ...core.sizes import highest
from ...operations.cases import Case
from ...runtime.description import IN_PLACE_STEP
from ...runtime.positions import BRANCH_FLAG
from ..model import Model
from ..samples import RELATIVE_ERROR, ModelWorkload


def in_place_workload(model: Model, main: ModelWorkload) -> ModelWorkload:
    """Each case holds every cache twice at its full capacity, so only three are taken."""
    flags = [place for place, each in enumerate(model.inputs) if each.name == BRANCH_FLAG]
    later = [case for case in main.checks if all(case.inputs[place].all() for place in flags)]
    cases = sorted(later, key=lambda case: sum(each.size for each in case.inputs))
    places = dict.fromkeys((0, len(cases) // 2, len(cases) - 1))
    checks = [_in_place(model, cases[place]) for place in places]
    return ModelWorkload([checks[0].inputs], checks)


def _in_place(model: Model, case: Case) -> Case:
    inputs, expected, before, after = list(case.inputs), list(case.expected), 0, 0
    rounding = 0.0
    pairs = zip(model.inputs, model.entries[IN_PLACE_STEP], strict=False)
    for place, (past, storage) in enumerate(pairs):
        for axis in (a for a, size in enumerate(past.shape) if size != storage.shape[a]):
            result, capacity = list(model.outputs).index(storage.name), highest(storage.shape[axis])
            before, after = inputs[place].shape[axis], expected[result].shape[axis]
            dtype = NUMPY_TYPES[storage.element]
            expected[result] = whole = _filled(expected[result].astype(dtype), axis, capacity)
            past_values, inputs[place] = inputs[place], whole.copy()
            inputs[place].swapaxes(0, axis)[:before] = past_values.swapaxes(0, axis)
            inputs[place].swapaxes(0, axis)[before:after] = 0
            if storage.element != past.element:
                rounding = RELATIVE_ERROR[storage.element]
    # Rounding the cache flips roundings in layers where the reference's nudges flipped none.
    least = max(rounding, float(np.median(case.spread))) if rounding and case.spread else 0
    return replace(
        case,
        label=f"{case.label}, with the caches in place",
        inputs=[*inputs, np.zeros(before, np.int8)],
        expected=[*expected, np.array(after, np.int64)],
        relative=max(case.relative, rounding),
        spread=[*(max(each, least) for each in case.spread), 0] if case.spread else (),
    )


def _filled(cache: Array, axis: int, length: int) -> Array:
    """Repeat a cache to fill its storage. Stale values must not be read, and an error is judged
    by the size of the whole."""
    if not cache.shape[axis]:
        return np.zeros((*cache.shape[:axis], length, *cache.shape[axis + 1 :]), cache.dtype)
    return cache.take(np.arange(length), axis, mode="wrap")
