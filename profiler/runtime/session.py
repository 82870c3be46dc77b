"""A conversation with a model whose state, such as a KV cache, goes out and comes back in."""

import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .description import ModelDescription
from .elements import Array
from .errors import ProfilerError, quoted, unknown
from .in_place import InPlaceCaches
from .inputs import TensorInfo, as_array
from .positions import CACHE_POSITION, PositionInputs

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

    @property
    def is_constant(self) -> bool:
        """A cache of an encoder's keys is made by the first call. Later ones return it empty."""
        return ".encoder." in self.input.name


class ModelSession:
    """A session keeps a model's state from one call to the next. Sessions share the weights.

    A cache starts empty, and a recurrent state as zeros. A call that fails changes nothing.
    """

    def __init__(
        self,
        run: Run,
        inputs: Sequence[TensorInfo],
        outputs: Sequence[TensorInfo],
        description: ModelDescription,
        pairs: Mapping[str, str] | None,
        in_place: InPlaceCaches | None = None,
    ) -> None:
        given, returned = ({each.name: each for each in own} for own in (inputs, outputs))
        if pairs is None:
            pairs = state_pairs(list(given), list(returned)) | (in_place.pairs if in_place else {})
            pairs |= {name: output for name, output in description.state.items() if name in given}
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
        self.inputs = [each for each in inputs if each.name not in pairs]
        self.outputs = [each for each in outputs if each.name not in pairs.values()]
        self._ranges, self._sums = description.ranges, description.sums
        self._lock, self._state_names = threading.Lock(), frozenset(pairs)
        states = [self._state(given[name], returned[out]) for name, out in pairs.items()]
        self._in_place = in_place if in_place and in_place.pairs.items() <= pairs.items() else None
        self._run = self._in_place.step if self._in_place else run
        stored = self._in_place.pairs if self._in_place else {}
        self._fed_back = [state for state in states if state.input.name not in stored]
        # The caches that are in place have one length, so the first stands for them all.
        self._states = [*self._fed_back, *[s for s in states if s.input.name in stored][:1]]
        self._grows = any(state.axis is not None for state in states)
        self._positions = PositionInputs(self.inputs, self._grows)
        self._static_length = 0
        self._arrays: dict[str, Array] = {}

    @property
    def length(self) -> int:
        """Count the positions that the caches hold. Static ones hold those up to the last fed."""
        return max(self._static_length, *map(self._length_of, self._states))

    def run(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """Take the inputs that are not state, and return the outputs that are not."""
        if not isinstance(feed, Mapping):
            raise ProfilerError(f"run takes a dict of inputs, not a {type(feed).__name__}.")
        for name in self._state_names.intersection(feed):
            raise ProfilerError(f"{name} is state, which the session feeds.")
        with self._lock:
            for state in self._states:
                self._check_room(state, feed)
            feed = {**self._positions.left_out_of(feed, self.length), **feed}
            outputs = self._run(feed | (self._arrays or self._first_arrays(feed)))
            self._arrays = {
                each.input.name: self._arrays[each.input.name]
                if each.is_constant and self._arrays and not outputs[each.output].size
                else outputs[each.output]
                for each in self._fed_back
            }
            if not self._grows and CACHE_POSITION in feed:
                self._static_length = int(np.max(feed[CACHE_POSITION], initial=-1)) + 1
        return {each.name: outputs[each.name] for each in self.outputs}

    def reset(self) -> None:
        self.rewind(0)

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` positions."""
        with self._lock:
            if isinstance(length, bool) or length not in range(self.length + 1):
                raise ProfilerError(f"cannot rewind to {quoted(length)} of {self.length}.")
            kept = dict(self._arrays) if length else {}
            for state in (each for each in self._states if length and not each.is_constant):
                if state.axis is None or self._length_of(state) != self.length:
                    raise ProfilerError(
                        f"cannot rewind {state.input.name}, which does not hold every position. "
                        "Use reset()."
                    )
                if (name := state.input.name) in kept:
                    kept[name] = kept[name][(*[slice(None)] * state.axis, slice(int(length)))]
            self._arrays, self._static_length = kept, 0
            if self._in_place:
                self._in_place.rewind(int(length))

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
        state = _State(given, returned.name, None)
        return replace(state, axis=growing[0]) if growing and not state.is_constant else state

    def _length_of(self, state: _State) -> int:
        if self._in_place and state.input.name in self._in_place.pairs:
            return self._in_place.length
        array = self._arrays.get(state.input.name)
        return 0 if array is None or state.axis is None else int(array.shape[state.axis])

    def _check_room(self, state: _State, feed: Mapping[str, Any]) -> None:
        if state.axis is None:
            return
        dimension, length = str((state.input.shape or ())[state.axis]), self._length_of(state)
        low, high = self._ranges[dimension]
        cure = "Use rewind() or reset(), or build with another --dim."
        if not low <= length <= high:
            problem = "the cache is full" if length > high else "the cache is too short"
            raise ProfilerError(
                f"{problem}: it holds {length} positions, and {dimension} was built for "
                f"{low}..{high}. {cure}"
            )
        for total, terms in self._sums.items():
            new, most = self._positions.new_tokens(feed)[1], self._ranges[total][1]
            if length and dimension in terms and length + new > most:
                raise ProfilerError(
                    f"the cache is full: it holds {length} positions, and {new} more would take "
                    f"{total} over {most}. {cure}"
                )

    def _first_arrays(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """Dimensions such as the batch take their sizes from the first call."""
        if not self._fed_back:
            return {}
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
            for state in self._fed_back
        }
