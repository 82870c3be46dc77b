"""A conversation with a model whose state, such as a KV cache, goes out and comes back in."""

import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .elements import Array
from .errors import ProfilerError, quoted, unknown
from .in_place import InPlaceStep
from .inputs import Ranges, TensorInfo, as_array

Run = Callable[[Mapping[str, Any]], dict[str, Array]]
# Exporters name an input and its output with these patterns, around a common part.
_PAIRED_NAMES = (
    (r"past_key_values(.*)", ("present{}", "present_key_values{}")),
    (r"past(.*)", ("present{}",)),
    (r"(.*)_in", ("{}_out",)),
    (r"(.*)", ("{}_out", "new_{}", "next_{}")),
)


def state_pairs(inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    """Find by name the output that is each input's next value."""
    pairs: dict[str, str] = {}
    for name in inputs:
        for pattern, forms in _PAIRED_NAMES:
            if match := re.fullmatch(pattern, name):
                for output in (form.format(match[1]) for form in forms):
                    if output in outputs:
                        pairs.setdefault(name, output)
    return pairs


@dataclass(frozen=True)
class _State:
    input: TensorInfo
    output: str
    axis: int | None
    """A cache grows along this axis. A recurrent state has none."""


class ModelSession:
    """A session keeps a model's state from one call to the next. Sessions share the weights.

    A cache starts empty, and a recurrent state as zeros. A call that fails changes nothing.
    """

    def __init__(
        self,
        run: Run,
        inputs: Sequence[TensorInfo],
        outputs: Sequence[TensorInfo],
        ranges: Ranges,
        pairs: Mapping[str, str] | None,
        in_place: InPlaceStep | None = None,
    ) -> None:
        given, returned = ({each.name: each for each in own} for own in (inputs, outputs))
        if pairs is None:
            pairs = state_pairs(list(given), list(returned)) | (in_place.pairs if in_place else {})
        if in_place and in_place.pairs.items() <= pairs.items():
            run = in_place
        if not pairs:
            raise ProfilerError(
                "no input is named like an output's past. Name them: "
                f"session(state={{INPUT: OUTPUT}}), of the inputs {', '.join(given)} and the "
                f"outputs {', '.join(returned)}."
            )
        for name, output in pairs.items():
            if name not in given:
                raise unknown("input", name, given)
            if output not in returned:
                raise unknown("output", output, returned)
        self._run, self._ranges, self._lock = run, ranges, threading.Lock()
        self.inputs = [each for each in inputs if each.name not in pairs]
        self.outputs = [each for each in outputs if each.name not in pairs.values()]
        self._states = [self._state(given[name], returned[out]) for name, out in pairs.items()]
        self._arrays: dict[str, Array] = {}

    @property
    def length(self) -> int:
        """Count the positions that the caches hold."""
        return max(map(self._length_of, self._states))

    def run(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """Take the inputs that are not state, and return the outputs that are not."""
        if not isinstance(feed, Mapping):
            raise ProfilerError(f"run takes a dict of inputs, not a {type(feed).__name__}.")
        with self._lock:
            for state in self._states:
                if state.input.name in feed:
                    raise ProfilerError(f"{state.input.name} is state, which the session feeds.")
                self._check_room(state)
            outputs = self._run({**feed, **(self._arrays or self._first_arrays(feed))})
            self._arrays = {state.input.name: outputs[state.output] for state in self._states}
        return {each.name: outputs[each.name] for each in self.outputs}

    def reset(self) -> None:
        with self._lock:
            self._arrays = {}

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` positions."""
        with self._lock:
            if isinstance(length, bool) or length not in range(self.length + 1):
                raise ProfilerError(f"cannot rewind to {quoted(length)} of {self.length}.")
            kept = {}
            for state in self._states if length else ():
                if state.axis is None or self._length_of(state) != self.length:
                    raise ProfilerError(
                        f"cannot rewind {state.input.name}, which does not hold every position. "
                        "Use reset()."
                    )
                array = self._arrays[state.input.name]
                kept[state.input.name] = array[(*[slice(None)] * state.axis, slice(int(length)))]
            self._arrays = kept

    def _state(self, given: TensorInfo, returned: TensorInfo) -> _State:
        """A cache's axis is the dynamic one whose size the output does not keep."""
        shape, result = given.shape or (), returned.shape or given.shape or ()
        fits = len(shape) == len(result) and given.dtype == returned.dtype
        changed = [axis for axis, size in enumerate(shape) if fits and size != result[axis]]
        if not fits or any(type(shape[a]) is type(result[a]) is int for a in changed):
            raise ProfilerError(
                f"{returned.name} is {returned.dtype} of shape {returned.shape}, so it cannot be "
                f"the next {given.name}, which is {given.dtype} of shape {given.shape}. A cache "
                "needs a range, such as --dim past=0..2047."
            )
        fed = {size for each in self.inputs for size in each.shape or ()}
        growing = [a for a in changed if isinstance(shape[a], str) and shape[a] not in fed]
        return _State(given, returned.name, growing[0] if growing else None)

    def _length_of(self, state: _State) -> int:
        array = self._arrays.get(state.input.name)
        return 0 if array is None or state.axis is None else int(array.shape[state.axis])

    def _check_room(self, state: _State) -> None:
        if state.axis is None:
            return
        dimension, length = str((state.input.shape or ())[state.axis]), self._length_of(state)
        low, high = self._ranges[dimension]
        if not low <= length <= high:
            problem = "the cache is full" if length > high else "the cache is too short"
            raise ProfilerError(
                f"{problem}: it holds {length} positions, and {dimension} was built for "
                f"{low}..{high}. Use rewind() or reset(), or build with another --dim."
            )

    def _first_arrays(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """Dimensions such as the batch take their sizes from the first call."""
        sizes = {name: low for name, (low, _) in self._ranges.items()}
        for each in self.inputs:
            given = as_array(each.name, feed.get(each.name)).shape
            pairs = zip(each.shape or (), given, strict=False)
            sizes |= {name: size for name, size in pairs if isinstance(name, str)}
        return {
            state.input.name: np.zeros(
                [s if isinstance(s, int) else sizes[str(s)] for s in state.input.shape or ()],
                state.input.dtype,
            )
            for state in self._states
        }
