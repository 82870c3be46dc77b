"""A source's named values, and the places among them where rounding errors leap."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..core.arrays import Array
from .samples import NUDGE, RELATIVE_ERROR, movement, nudged

_LEAP, _MOST_PASSES = 30, 8


@dataclass(frozen=True)
class Step:
    node: str
    """Messages describe the node that makes the value in these words."""
    operands: Sequence[str]
    is_tensor: bool = True


@dataclass(frozen=True)
class Dataflow:
    steps: Mapping[str, Step]
    """Each computed value has its step here, in the order that they run."""
    outputs: Sequence[str]

    @property
    def tensors(self) -> list[str]:
        return [name for name, step in self.steps.items() if step.is_tensor]


@dataclass(frozen=True)
class Probe:
    """This is a way to run a source, and to look inside it."""

    shown: Sequence[str] = ()
    """These values are returned after the outputs, as their nodes computed them."""
    cuts: Sequence[str] = ()
    """Each call has an array for each of these after its inputs, which the value's readers get."""
    is_nudged: bool = False
    """The weights are moved by a few of their last places."""


Run = Callable[[Sequence[Sequence[Array]], Probe], list[list[Array]]]


def stabilizing_cuts(flow: Dataflow, run: Run, arrays: Sequence[Array]) -> list[str]:
    """Find values that, once they are held fixed, keep a nudge from making the outputs jump."""
    shown, cuts = flow.tensors, list[str]()
    (plain,) = run([arrays], Probe(shown))
    count = len(plain) - len(shown)
    values = dict(zip(shown, plain[count:], strict=True))
    for _ in range(_MOST_PASSES):
        call = [*map(nudged, arrays), *(values[name] for name in cuts)]
        moved = list(map(movement, *run([call], Probe(shown, cuts, is_nudged=True)), plain))
        if max(moved[:count]) <= RELATIVE_ERROR["f32"]:
            break
        found = _before_first_leaps(flow, dict(zip(shown, moved[count:], strict=True)), cuts)
        if not (found := [name for name in found if values[name].dtype == np.float32]):
            break
        cuts += found
    return cuts


def _before_first_leaps(
    flow: Dataflow, movements: Mapping[str, float], cuts: Sequence[str]
) -> list[str]:
    """List the operands of each step that magnifies their movement, if no earlier one did."""
    seen, after_leap, found = dict[str, float](), set[str](), dict[str, None]()
    for name, step in flow.steps.items():
        moving = [each for each in step.operands if seen.get(each)]
        before = max((seen[each] for each in moving), default=0)
        seen[name] = 0 if name in cuts else movements.get(name, before)
        if not after_leap.isdisjoint(step.operands):
            after_leap.add(name)
        elif seen[name] > _LEAP * max(before, NUDGE):
            after_leap.add(name)
            found |= dict.fromkeys([each for each in moving if each in movements] or [name])
    return list(found)
