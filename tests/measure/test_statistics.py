import random

import pytest

from profiler.measure.statistics import MIN_ROUNDS, speedup


def noisy_race(chooser, rounds, ratio):
    """Times that drift together by up to 66%, with noise and an occasional stall of their own."""
    drifts = [chooser.uniform(1, 1.66) for _ in range(rounds)]

    def times(scale):
        return [
            scale * drift * chooser.gauss(1, 0.02) * (3 if chooser.random() < 0.03 else 1)
            for drift in drifts
        ]

    return speedup(times(1 / ratio), times(1))


@pytest.mark.parametrize("rounds", [MIN_ROUNDS, 15, 40])
def test_the_interval_covers_the_truth_and_equals_tie(rounds):
    chooser = random.Random(0)
    races = [noisy_race(chooser, rounds, 1.5) for _ in range(1000)]
    assert sum(race.low <= 1.5 <= race.high for race in races) >= 940
    assert sum(noisy_race(chooser, rounds, 1).is_tie for _ in range(1000)) >= 980


def test_a_real_difference_is_seen_through_drift():
    chooser = random.Random(1)
    assert all(noisy_race(chooser, 30, 1.1).is_faster for _ in range(50))
