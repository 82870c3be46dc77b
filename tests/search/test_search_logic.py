"""Standings, the final race, budgets and the choice of winners, on fakes."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from fakes import CPU, FakeRunner, fake_session, named_program

from profiler.core.program import Status
from profiler.generators.configs import candidates
from profiler.generators.sweep import Problem
from profiler.measure.measurement import Measurement
from profiler.models.measuring import search as model_search
from profiler.models.measuring.job import Listener
from profiler.models.measuring.search import search_within_budget
from profiler.models.planning.plan import Part, Plan
from profiler.operations.base import Operation
from profiler.recipes.config import Config, Dispatch
from profiler.results.store import Phase, Record, Store
from profiler.results.winners import best_of
from profiler.search.search import Search, SearchOptions

OPERATION = Operation.parse("matmul_200x300x400_f32")
CONFIGS = [each.config for each in candidates(OPERATION, CPU)]
STOCK = {"default": 0.03, "o3": 0.02, "data_tiling": 0.025}


@pytest.fixture
def store(monkeypatch):
    def labelled(dispatch, *_):
        return named_program(dispatch.config.label)

    for module in ("search.standings", "models.measuring.search"):
        monkeypatch.setattr(f"profiler.{module}.program_for", labelled)
    with Store(Path(":memory:")) as store:
        yield store


def times(**special):
    return lambda name: {**STOCK, **special}.get(name, 0.01)


def search(session, budget=30, strategy="exhaustive", configs=()):
    options = SearchOptions(budget, strategy)
    return Search(session, Problem(OPERATION, configs=configs), options, lambda _: None).run()


def test_the_fastest_wins_within_the_budget_and_is_remembered(store):
    best = CONFIGS[17]
    runner = FakeRunner(times(**{best.label: 0.008}), noise=0.01)
    result = search(fake_session(runner, store))
    assert (result.config, result.best_stock.label) == (best, "o3")
    assert result.speedup_vs_stock.ratio == pytest.approx(2.5, rel=0.03)
    assert result.speedup_vs_default.ratio == pytest.approx(3.75, rel=0.03)
    assert 25 < runner.now <= 30
    spent = runner.now
    again = search(fake_session(runner, store))
    assert (again.from_store, again.config, runner.now) == (True, best, spent)
    longer = search(fake_session(runner, store), 45)
    assert longer.trials > result.trials
    assert runner.now - spent < 17


def test_a_fast_wrong_config_never_wins_and_a_slow_one_gets_one_look(store):
    liar, honest, slow = (config.label for config in CONFIGS[5:8])
    seconds = times(**{liar: 0.001, honest: 0.008, slow: 0.2})
    runner = FakeRunner(seconds, wrong=lambda name: name == liar)
    assert search(fake_session(runner, store)).config.label == honest
    assert runner.sampled[slow] == 1


def test_stock_wins_when_nothing_else_compiles_or_is_faster(store):
    refusing = fake_session(FakeRunner(times()), store, refuses=lambda name: name not in STOCK)
    assert search(refusing, 5).config.label == "o3"
    result = search(fake_session(FakeRunner(times(o3=0.005)), store), 5, "random")
    assert (result.config.label, result.beats_stock) == ("o3", False)
    assert result.tuned_vs_stock.ratio == pytest.approx(0.5)


def test_a_config_of_the_user_s_own_is_tried(store):
    own = Config.of("tiled", mr=3, nr=8, kr=1, mc=9, nc=8)
    runner = FakeRunner(times(**{own.label: 0.002}))
    assert search(fake_session(runner, store), 3, configs=(own,)).config == own


def test_an_inconclusive_result_is_not_final(store):
    runner = FakeRunner(lambda name: 0.01, noise=0.4, seed=1)
    assert not search(fake_session(runner, store), 3).is_conclusive
    assert not search(fake_session(runner, store), 3).from_store


def test_a_model_s_budget_goes_where_the_time_is(store):
    runner = FakeRunner(times())
    heavy, light, slight = (Operation("matmul", 256, 256, k) for k in (512, 256, 128))
    weights, options = {light: 1.0, heavy: 9.0, slight: 0.001}, SearchOptions(strategy="exhaustive")
    results = [
        t.result
        for t in search_within_budget(fake_session(runner, store), weights, options, 40, id)
    ]
    assert [each.operation for each in results[:2]] == [heavy, light]
    assert results[0].budget > 2 * results[1].budget
    assert runner.now <= 40


def test_a_borrowed_winner_does_not_replace_a_better_config_of_the_draft(store, monkeypatch):
    fused, stored, borrowed = replace(OPERATION, tail=("relu",)), CONFIGS[40], CONFIGS[50]
    runner = FakeRunner(times(**{stored.label: 0.005, borrowed.label: 0.008}))
    winner = SimpleNamespace(result=SimpleNamespace(operation=fused, config=borrowed), entry=None)
    monkeypatch.setattr(model_search, "search_within_budget", lambda *_: [winner])
    job = SimpleNamespace(search=SearchOptions(), seconds_left=60, listener=Listener(), typical=())
    job.model = SimpleNamespace(inputs=[])
    contest = SimpleNamespace(session=fake_session(runner, store), job=job, seconds_to_finish=0)
    parts = (Part(each.name, operation=each, config=stored) for each in (OPERATION, fused))
    entries = model_search.search(contest, Plan((), tuple(parts)), None).entries
    assert runner.sampled[borrowed.label]
    assert [e.config for e in entries if e.operation == OPERATION.name] == [stored.to_dict()]


def record(run, seconds, speedup=None, status=Status.VERIFIED, phase=Phase.WINNER, program=None):
    measurement = Measurement(Dispatch(OPERATION, CONFIGS[0]), status, "", (seconds,), 1, speedup)
    return Record(measurement, run, phase, program or f"{run} {seconds}", {})


@pytest.mark.parametrize(
    ("records", "winner"),
    [
        ([record("a", 1, 2), record("b", 3, 4)], 1),
        ([record("a", 9), record("b", 1)], 1),
        ([record("a", 1), record("b", 9, 2)], 0),
        ([record("a", 1, status=Status.UNVERIFIED), record("a", 2)], 1),
        ([record("a", 1, phase=Phase.SEARCH), record("a", 2, phase=Phase.FINAL)], 1),
        (
            [
                record("a", 1, 9, program="p"),
                record("b", 2, 3),
                record("c", 1, status=Status.WRONG, program="p"),
            ],
            1,
        ),
    ],
    ids=["by speed-up", "no default", "one lacks it", "verified", "raced", "found wrong later"],
)
def test_the_best_of_several_runs(records, winner):
    assert best_of(records) is records[winner]


@pytest.mark.parametrize(("tuned_seconds", "stock_wins"), [(0.3, False), (1.5, True)])
def test_when_pressed_for_time_only_a_stock_mode_that_could_win_is_verified(
    store, tuned_seconds, stock_wins
):
    verified = []
    runner = FakeRunner(lambda name: 1.0 if name in STOCK else tuned_seconds, wrong=verified.append)
    large = Problem(Operation.parse("matmul_2048x2048x2048_f32"))
    result = Search(fake_session(runner, store), large, SearchOptions(5), lambda _: None).run()
    assert result.config.is_stock == stock_wins
    assert result.config.label in verified
    assert ("default" in verified) == stock_wins
    assert not {"o3", "data_tiling"} & set(runner.sampled)
