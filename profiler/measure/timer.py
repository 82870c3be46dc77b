"""Timing rivals in interleaved rounds, so that the machine's drift reaches all alike."""

import random
from collections.abc import Callable, Sequence
from itertools import product
from math import ceil

from .kernel import DriftProbe
from .runner import KernelError, Runner
from .timing import SAMPLE_SECONDS, WARM_UP_BELOW_SECONDS, Timing

METHOD = "interleaved-1"
"""Part of every stored result's key. Change it when times stop being comparable."""


def method_name(cold: bool) -> str:
    return f"{METHOD} {'cold' if cold else 'warm'}"


def calibrate(runner: Runner, timings: Sequence[Timing], timeout: float | None = None) -> None:
    """Pay the first call's costs, and find how many launches fill a sample."""
    for timing in timings:
        if not timing.call_seconds and not timing.error:
            _calibrate(runner, timing, timeout)


def _calibrate(runner: Runner, timing: Timing, timeout: float | None) -> None:
    repeats = timing.repeats
    try:
        seconds = runner.sample(timing.rival, 1, warm_up=False, timeout=timeout) * repeats
        if seconds < WARM_UP_BELOW_SECONDS:
            count = min(20, ceil(SAMPLE_SECONDS / 5 / seconds))
            seconds = runner.sample(timing.rival, count, warm_up=False) * repeats
    except KernelError as error:
        timing.fail(error)
        return
    timing.call_seconds = seconds
    timing.launches = timing.launches or max(1, round(SAMPLE_SECONDS / seconds))


def race(
    runner: Runner,
    timings: Sequence[Timing],
    rounds: int,
    *,
    max_rounds: int = 0,
    seconds: float = 0.0,
    with_drift_probe: bool = False,
    on_round: Callable[[], None] = lambda: None,
) -> None:
    """Add `rounds` samples to each timing, and up to `max_rounds` while they fit in `seconds`.

    A timing that fails gets its `error` and drops out.
    """
    deadline = runner.clock() + seconds
    # It says nothing of a GPU's speed.
    probes = [Timing(DriftProbe())] if with_drift_probe and runner.runtime.cpus else []
    order, shuffler = [*timings, *probes], random.Random()
    calibrate(runner, order)
    for done in range(max(rounds, max_rounds)):
        order = [timing for timing in order if not timing.error]
        if done >= rounds and runner.clock() + sum(x.sample_cost for x in order) > deadline:
            return
        shuffler.shuffle(order)
        for timing in order:
            warm_up, began = timing.warms_up, runner.clock()
            timeout = runner.timeout + 10 * timing.sample_cost
            try:
                timing.samples.append(
                    runner.sample(timing.rival, timing.launches, warm_up=warm_up, timeout=timeout)
                )
            except KernelError as error:
                timing.fail(error)
            timing.wall_seconds = runner.clock() - began
        for timing, probe in product(timings, probes):
            timing.drift += [] if probe.error else probe.samples[-1:]
        on_round()
