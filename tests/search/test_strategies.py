import runpy
from statistics import median

import pytest
from support import CPU, ROOT

from profiler import Operation
from profiler.generators.configs import candidates
from profiler.search.strategies import STRATEGIES

FOUND = candidates(Operation.parse("matmul_200x300x400_f32"), CPU)
SWEEPS = sorted((ROOT / "benchmarks" / "sweeps").glob("*.json"))
replay = runpy.run_path(str(ROOT / "benchmarks" / "search_quality.py"))["replay"]


@pytest.mark.parametrize("name", STRATEGIES)
def test_each_config_is_proposed_once_unless_it_was_told(name):
    strategy, proposed = STRATEGIES[name](FOUND, [], 0), []
    strategy.tell(FOUND[0].config, None)
    while configs := strategy.propose(25):
        proposed += configs
        for config in configs:
            strategy.tell(config, 1.0 + config["mr"])
    assert sorted(c.name for c in proposed) == sorted(c.config.name for c in FOUND[1:])


@pytest.mark.parametrize("name", ["default", "random"])
def test_the_seed_decides(name):
    first, again, other = (STRATEGIES[name](FOUND, [], seed).propose(20) for seed in (1, 1, 2))
    assert first == again != other


def test_the_model_s_best_and_a_near_winner_come_first():
    hint = FOUND[-1].config
    assert STRATEGIES["default"](FOUND, [hint], 0).propose(2) == [FOUND[0].config, hint]


def test_every_recipe_gets_a_trial():
    strategy = STRATEGIES["default"](FOUND, [], 0)
    for config in strategy.propose(4):
        strategy.tell(config, 1.0)
    assert {config.recipe for config in strategy.propose(4)} == {"blocked", "packed", "tiled"}


@pytest.mark.parametrize("sweep", SWEEPS, ids=lambda path: path.stem)
def test_replayed_the_default_nears_the_best_ahead_of_random(sweep):
    default, random = (
        [replay(sweep, name, seed) for seed in range(21)] for name in ("default", "random")
    )
    assert median(gaps[-1] for gaps in default) <= 0.03
    assert median(map(sum, default)) < median(map(sum, random))
