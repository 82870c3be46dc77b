"""A kernel can read or write out of bounds and still give the right values."""

import random
from dataclasses import replace

import pytest
from bounds_support import FAMILIES, check_bounds, ragged_operation
from support import CPU, failures

from profiler import Config, Operation
from profiler.emitters.vectors import Vectors
from profiler.generators.configs import candidates
from profiler.toolchain.compiler import CompileOptions, Compiler

pytestmark = pytest.mark.slow


def test_explicit_loops_stay_in_their_buffers(tmp_path, runner, monkeypatch):
    check_bounds(monkeypatch)
    target = replace(CPU, cache_bytes=(2 << 10, 16 << 10, 128 << 10), threads=3)
    configs = {}
    for seed, operation in enumerate(map(ragged_operation, range(len(FAMILIES)))):
        found = [each.config for each in candidates(operation, target)]
        random.Random(seed).shuffle(found)
        by_recipe = {each.recipe: each for each in found if each.recipe not in ("tiled", "packed")}
        configs[operation] = list(by_recipe.values())
    assert failures(Compiler(tmp_path, target, CompileOptions(jobs=1)), runner, configs) == {}


def test_a_read_past_the_end_is_caught(compiler, runner, monkeypatch):
    check_bounds(monkeypatch)
    load = Vectors.load
    monkeypatch.setattr(Vectors, "load", lambda code, source, *_: load(code, source))
    operation = Operation.parse("softmax_1x33_f32")
    (reason,) = failures(compiler, runner, {operation: [Config.of("rows")]}).values()
    assert "crashed" in reason
