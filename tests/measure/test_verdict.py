"""On a fake runner."""

import pytest
from fakes import FakeCompiler, FakeRunner, named_program

from profiler.measure.evaluation import Evaluator, Rounds
from profiler.measure.statistics import MIN_ROUNDS
from profiler.measure.verdict import decide


def race(times, rounds=MIN_ROUNDS, allowance=5.0, **noise):
    runner = FakeRunner(times.__getitem__, **noise)
    evaluator = Evaluator(FakeCompiler(runner), runner)
    tuned, *stock = evaluator.build({name: named_program(name) for name in times})
    return decide(evaluator, [tuned], stock, Rounds(rounds), allowance), runner


@pytest.mark.parametrize("noise", [0.02, 0.1])
def test_outliers_neither_hide_a_win_nor_invent_one(noise):
    def verdicts(gain):
        times = {"tuned": 0.01 / gain, "default": 0.01}
        return [race(times, noise=noise, outliers=0.15, seed=seed)[0] for seed in range(100)]

    assert sum(each.winner.label == "tuned" for each in verdicts(1.3)) >= 99
    assert sum(each.tuned_vs_stock.is_faster for each in verdicts(1)) <= 5


def test_a_clear_race_stops_at_once():
    verdict, _ = race({"tuned": 0.01, "default": 0.05, "o3": 0.02})
    assert (verdict.winner.label, verdict.best_stock.label) == ("tuned", "o3")
    assert verdict.is_conclusive
    assert verdict.tuned_vs_stock.ratio == pytest.approx(2)
    assert len(verdict.winner.timing.samples) == MIN_ROUNDS


@pytest.mark.parametrize("tuned", [0.00995, 0.02])
def test_stock_wins_when_level_or_ahead(tuned):
    verdict, _ = race({"tuned": tuned, "default": 0.03, "o3": 0.01})
    assert (verdict.winner.label, verdict.best_stock.label) == ("o3", "o3")
    assert verdict.is_conclusive


def test_an_undecided_race_keeps_to_its_allowance_and_to_the_better_estimate():
    times = {"tuned": 0.1, "default": 3.0, "o3": 0.1}
    races = [race(times, allowance=2, noise=0.2, seed=seed) for seed in range(10)]
    verdict, runner = next(each for each in races if not each[0].is_conclusive)
    assert (verdict.winner.label == "tuned") == (verdict.tuned_vs_stock.ratio > 1)
    assert MIN_ROUNDS + 5 <= len(verdict.winner.timing.samples) <= MIN_ROUNDS + 12
    assert runner.sampled["default"] == 1 + MIN_ROUNDS
