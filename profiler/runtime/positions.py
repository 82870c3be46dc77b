"""The inputs of a decoder that only say where its new tokens stand, which a session can fill in."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .elements import Array
from .inputs import TensorInfo, as_array

TOKEN_INPUTS = ("input_ids", "decoder_input_ids", "inputs_embeds")
CACHE_POSITION, BRANCH_FLAG = "cache_position", "use_cache_branch"
# Each takes the batch, the positions so far and the count of new ones. No token is padding.
_FILLERS: dict[str, Callable[[int, int, int], Array]] = {
    "attention_mask": lambda batch, past, new: np.ones((batch, past + new), np.int64),
    "position_ids": lambda batch, past, new: np.tile(np.arange(past, past + new), (batch, 1)),
    CACHE_POSITION: lambda batch, past, new: np.arange(past, past + new),
    BRANCH_FLAG: lambda batch, past, new: np.array([past > 0]),
}


class PositionInputs:
    def __init__(self, inputs: Sequence[TensorInfo], grows: bool) -> None:
        names = [each.name for each in inputs]
        self._tokens = next((name for name in TOKEN_INPUTS if name in names), "")
        fillers = _FILLERS if grows else [CACHE_POSITION]  # A static cache's mask is no sum.
        self._filled = [name for name in names if name in fillers and self._tokens]
        if "decoder_input_ids" in names:  # Then the plain names are the encoder's.
            self._tokens = "decoder_input_ids"
            self._filled = [name for name in self._filled if name != "attention_mask"]

    def new_tokens(self, feed: Mapping[str, Any]) -> tuple[int, int]:
        """Return the batch and the length of a call's tokens. The call refuses bad ones."""
        shape = as_array(self._tokens, feed.get(self._tokens)).shape
        return (shape[0], shape[1]) if shape[1:] else (1, 1)

    def left_out_of(self, feed: Mapping[str, Any], past: int) -> dict[str, Array]:
        missing = [name for name in self._filled if name not in feed]
        batch, new = self.new_tokens(feed) if missing else (0, 0)
        return {name: _FILLERS[name](batch, past, new) for name in missing}
