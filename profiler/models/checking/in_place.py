"""Checking the twin of `main` that keeps its caches in place against what `main` must give."""

from dataclasses import replace

import numpy as np

from ...core.arrays import NUMPY_TYPES, Array
from ...core.sizes import highest
from ...operations.cases import Case
from ...runtime.description import IN_PLACE_STEP
from ..model import Model
from ..samples import RELATIVE_ERROR, ModelWorkload


def in_place_workload(model: Model, main: ModelWorkload) -> ModelWorkload:
    """Each case holds every cache twice at its full capacity, so only three are taken."""
    cases = sorted(main.checks, key=lambda case: sum(each.size for each in case.inputs))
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
            inputs[place] = _padded(inputs[place], axis, capacity, storage.element)
            expected[result] = _padded(expected[result], axis, capacity, storage.element)
            if storage.element != past.element:
                rounding = RELATIVE_ERROR[storage.element]
    return replace(
        case,
        label=f"{case.label}, with the caches in place",
        inputs=[*inputs, np.zeros(before, np.int8)],
        expected=[*expected, np.array(after, np.int64)],
        relative=max(case.relative, rounding),
        spread=[*(max(each, rounding) for each in case.spread), 0] if case.spread else (),
    )


def _padded(array: Array, axis: int, length: int, element: str) -> Array:
    room = [(0, length - size if each == axis else 0) for each, size in enumerate(array.shape)]
    return np.pad(array.astype(NUMPY_TYPES[element], copy=False), room)
