"""Noticing that the parameters which were built into a torch.compile graph have changed."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..models.importers.torch.program import to_numpy

_SAMPLED_ELEMENTS = 16
_watched: "weakref.WeakSet[BuiltInWeights]" = weakref.WeakSet()


class BuiltInWeights:
    """A tensor's version shows most changes. A fused optimiser and a write through `.data` leave it
    as it was, so optimisers' steps are watched too, and a few elements of each tensor are read."""

    def __init__(self, parameters: Sequence[Any]) -> None:
        # Holding the parameters keeps others from taking their addresses.
        self._parameters, self._stamps = list(parameters), _stamps(parameters)
        in_memory = (each for each in parameters if each.is_cpu and each.is_contiguous())
        flat = [to_numpy(each).reshape(-1) for each in in_memory]
        self._views = [each[:: each.size // _SAMPLED_ELEMENTS | 1] for each in flat]
        self._samples, self._was_stepped = self._sampled(), False
        _watched.add(self)

    def are(self, parameters: Sequence[Any]) -> bool:
        """Tell whether these are the same parameters, with the same values."""
        is_same = not self._was_stepped and _stamps(parameters) == self._stamps
        return is_same and self._sampled() == self._samples

    def notice_step(self, stepped: set[int]) -> None:
        self._was_stepped |= not stepped.isdisjoint(map(id, self._parameters))

    def _sampled(self) -> list[bytes]:
        return [view.tobytes() for view in self._views]


def _stamps(parameters: Sequence[Any]) -> list[tuple[int, int]]:
    return [(each._version, each.data_ptr()) for each in parameters]


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
    for weights in list(_watched):
        weights.notice_step(stepped)


register_optimizer_step_post_hook(_after_step)
