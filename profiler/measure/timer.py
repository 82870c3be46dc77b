"""Timing rivals in interleaved rounds, so that the machine's drift reaches all alike."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product
from math import ceil
from statistics import median

from .kernel import Kernel, Rival, Yardstick
from .runner import KernelError, Runner

METHOD = "interleaved-1"
"""Part of every stored result's key. Change it when times stop being comparable."""

SAMPLE_SECONDS = 0.01
# Past this, what the previous rival left in the caches no longer shows in a launch.
_WARM_UP_BELOW_SECONDS = 0.05


def method_name(cold: bool) -> str:
    return f"{METHOD} {'cold' if cold else 'warm'}"


@dataclass(eq=False)
class Lane:
    """One rival in a race."""

    rival: Rival
    launches: int = 0
    """For each sample; chosen by calibration when 0."""
    call_seconds: float = 0.0
    """A rough time of one call, once calibrated."""
    samples: list[float] = field(default_factory=list)
    yardstick: list[float] = field(default_factory=list)
    """What the yardstick took in the round of each sample, in a race that had it."""
    error: str = ""

    @property
    def seconds(self) -> float:
        return median(self.samples)

    @property
    def launch_seconds(self) -> float:
        """What calibration saw of one launch."""
        return self.call_seconds / (self.rival.repeats if isinstance(self.rival, Kernel) else 1)

    @property
    def sample_cost(self) -> float:
        return self.call_seconds * (self.launches + (self.call_seconds < _WARM_UP_BELOW_SECONDS))

    def afresh(self) -> "Lane":
        return Lane(self.rival, self.launches, self.call_seconds)


def calibrate(runner: Runner, lanes: Sequence[Lane], timeout: float | None = None) -> None:
    """Pay the first call's costs, and find how many launches fill a sample."""
    for lane in lanes:
        if not lane.call_seconds and not lane.error:
            _calibrate(runner, lane, timeout)


def _calibrate(runner: Runner, lane: Lane, timeout: float | None) -> None:
    repeats = lane.rival.repeats if isinstance(lane.rival, Kernel) else 1
    try:
        seconds = runner.sample(lane.rival, 1, warm_up=False, timeout=timeout) * repeats
        if seconds < _WARM_UP_BELOW_SECONDS:
            count = min(20, ceil(SAMPLE_SECONDS / 5 / seconds))
            seconds = runner.sample(lane.rival, count, warm_up=False) * repeats
    except KernelError as error:
        lane.error = str(error)
        return
    lane.call_seconds = seconds
    lane.launches = lane.launches or max(1, round(SAMPLE_SECONDS / seconds))


def race(
    runner: Runner,
    lanes: Sequence[Lane],
    rounds: int,
    *,
    max_rounds: int = 0,
    seconds: float = 0.0,
    with_yardstick: bool = False,
    on_round: Callable[[], None] = lambda: None,
) -> None:
    """Add `rounds` samples to each lane, and up to `max_rounds` while they fit in `seconds`.

    A lane that fails gets its `error` and drops out.
    """
    deadline = time.monotonic() + seconds
    # It says nothing of a GPU's speed.
    yardsticks = [Lane(Yardstick())] * (with_yardstick and bool(runner.runtime.cpus))
    order, shuffler = [*lanes, *yardsticks], random.Random()
    calibrate(runner, order)
    for done in range(max(rounds, max_rounds)):
        order = [lane for lane in order if not lane.error]
        if done >= rounds and time.monotonic() + sum(x.sample_cost for x in order) > deadline:
            return
        shuffler.shuffle(order)
        for lane in order:
            warm_up = lane.call_seconds < _WARM_UP_BELOW_SECONDS
            timeout = runner.timeout + 10 * lane.sample_cost
            try:
                lane.samples.append(
                    runner.sample(lane.rival, lane.launches, warm_up=warm_up, timeout=timeout)
                )
            except KernelError as error:
                lane.error = str(error)
        for lane, yardstick in product(lanes, yardsticks):
            lane.yardstick += [] if yardstick.error else yardstick.samples[-1:]
        on_round()
