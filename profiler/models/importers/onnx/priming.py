"""Sample inputs for a decoder, with a cache that the model itself has filled.

On random keys and values a deep quantised model is so sensitive to rounding that a check would
have to allow almost any logits.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ....core.arrays import Array
from ....runtime.positions import BRANCH_FLAG
from ....runtime.session import state_pairs
from ...samples import sample_inputs
from ...signature import Input, point_at, ranges_of
from .files import load
from .reference import plain_outputs

_TOKENS = 32


def primed_inputs(path: Path, inputs: Sequence[Input]) -> list[Array]:
    """Return the inputs of a call that follows a prompt, or none if no call can start empty."""
    outputs, names = list(load(path)[0].graph.outputs), [each.name for each in inputs]
    pairs = state_pairs(names, [str(each.name) for each in outputs])
    vocabulary = outputs[0].shape[-1] if outputs[0].name == "logits" and outputs[0].shape else None
    ranges = ranges_of(inputs)
    if BRANCH_FLAG in names or not isinstance(vocabulary, int):
        return []
    room = [each.high for name, each in ranges.items() if "past" in name and each.low == 0]
    if not room:
        return []
    sizes = {name: each.low for name, each in ranges.items()}
    if tokens := ranges.get(name := inputs[names.index("input_ids")].dims[-1]):
        sizes[name] = max(tokens.low, min(tokens.high, _TOKENS, *room))
    arrays = dict(zip(names, sample_inputs(inputs, {}, point_at(inputs, 0, sizes)), strict=True))
    ids, random = arrays["input_ids"], np.random.default_rng(0)
    ids[...] = random.integers(0, vocabulary, ids.shape)
    if "position_ids" in arrays:
        arrays["position_ids"][...] = np.arange(ids.shape[-1])
    if ids.shape[-1] > min(room):
        return []
    results = plain_outputs(path, list(arrays.values()))
    returned = dict(zip((each.name for each in outputs), results, strict=True))
    # Tokens that were repeated to fill a long call would make some positions chaotic.
    longest = *ids.shape[:-1], tokens.high if tokens else ids.shape[-1]
    arrays["input_ids"] = random.integers(0, vocabulary, longest, ids.dtype)
    if "position_ids" in arrays:
        positions = arrays["position_ids"]
        arrays["position_ids"] = positions.take(np.arange(longest[-1]), -1, mode="wrap")
    return [returned[pairs[name]] if name in pairs else arrays[name] for name in names]
