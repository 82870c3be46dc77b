"""Choosing the mixture of precisions that saves the most time within an error bound.

The parts' errors are nearly independent, so their squares add. That orders the steps, and says how
many to try. Only a measurement of the whole mixture accepts one.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import inf, sqrt

from ...planning.precision import Form

_GUIDED_TRIES = 3


@dataclass(frozen=True)
class Step:
    """One part in one form, with what that alone does to the model."""

    place: int
    form: Form
    saved_ms: float
    harm: float


Mixture = Sequence[Step]
"""A later step for a part replaces an earlier one."""
ErrorOf = Callable[[Mixture], float]


def in_effect(mixture: Mixture) -> list[Step]:
    return list({step.place: step for step in mixture}.values())


def predicted_error(mixture: Mixture) -> float:
    return sqrt(sum(step.harm**2 for step in in_effect(mixture)))


def in_order_of_worth(options: Iterable[Step]) -> list[Step]:
    """Order steps by the time that each saves for the squared error that it adds, over the part's
    step before. One that saves nothing over that is left out."""
    priced = []
    usable = sorted((each for each in options if each.harm < inf), key=lambda each: each.place)
    for _, own in groupby(usable, lambda each: each.place):
        left, saved_ms, square = list(own), 0.0, 0.0
        while left := [each for each in left if each.saved_ms > saved_ms]:
            prices = [(each.harm**2 - square) / (each.saved_ms - saved_ms) for each in left]
            step = left[prices.index(min(prices))]
            priced.append((min(prices), step))
            saved_ms, square = step.saved_ms, step.harm**2
    return [step for _, step in sorted(priced, key=lambda pair: pair[0])]


def fastest_within(
    steps: Sequence[Step], bound: float, error_of: ErrorOf, has_time: Callable[[], bool]
) -> Mixture:
    """Find how many of the first steps keep the bound, and then fill what room is left."""
    good, bad, scale, tries = 0, len(steps) + 1, 1.0, 0
    predicted = [predicted_error(steps[:count]) for count in range(bad)]
    while bad - good > 1 and (has_time() or not good):
        count = sum(scale * each <= bound for each in predicted) - 1
        count = min(max(count, good + 1), bad - 1) if tries < _GUIDED_TRIES else (good + bad) // 2
        error, tries = error_of(steps[:count]), tries + 1
        good, bad = (count, bad) if error <= bound else (good, count)
        if error <= bound or not good:
            scale = error / predicted[count] if predicted[count] else scale
    mixture = list(steps[:good])
    for step in steps[bad:]:
        if scale * predicted_error([*mixture, step]) <= bound:
            mixture.append(step)
    is_better = mixture[good:] and has_time() and error_of(mixture) <= bound
    return mixture if is_better else steps[:good]


def backed_off(mixture: Mixture, error: float, bound: float) -> Mixture:
    """Drop the last steps of a mixture that broke the bound, as many as its error calls for."""
    allowed = predicted_error(mixture) * (max(bound / error, 0.5) if error < inf else 0.5)
    mixture = mixture[:-1]
    while mixture and predicted_error(mixture) > allowed:
        mixture = mixture[:-1]
    return mixture


def confirmed(mixture: Mixture, bound: float, error_of: ErrorOf) -> Mixture:
    while mixture and (error := error_of(mixture)) > bound:
        mixture = backed_off(mixture, error, bound)
    return mixture
