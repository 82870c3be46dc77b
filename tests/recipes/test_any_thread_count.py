"""A kernel that was built for one thread count shares its work among any other."""

from dataclasses import replace

import pytest
from support import CPU, failures

from profiler import Dispatch, Operation
from profiler.backends.registry import runtime_for
from profiler.emitters.loops import Loops
from profiler.generators.configs import candidates
from profiler.measure.runner import Runner
from profiler.recipes.cpu import sharing
from profiler.recipes.programs import program_for

NAMES = [
    "matmul_37x150x70_f32_bias",
    "conv2d_nhwc_1..2x9x9x8_70x3x3_p1_f32_const",
    "depthwise_conv2d_nhwc_1x3x5x200_3x3_p1_f32",
    "attention_1x2x1..29x31x8_f32_causal",
    "cached_attention_1x2x2x300x8_kv1_r8_f32",
    "block_matmul_1x150x64_f32_ui4_b32_rms_norm_rounded_gated",
    "softmax_9x40_f32",
    "quantized_matmul_19x150x70_ui8_i8_f32_zp_const",
]


def with_threads(count):
    runtime = runtime_for(CPU, None)
    return Runner(replace(runtime, driver="local-task", cpus=runtime.cpus * count, pinned=False))


def best_configs(names):
    configs = {}
    for operation in map(Operation.parse, names):
        best = {each.config.recipe: each.config for each in reversed(candidates(operation, CPU))}
        configs[operation] = [best[name] for name in best.keys() - {"tiled", "packed"}]
    return configs


@pytest.fixture
def any_work_is_shared(monkeypatch):
    monkeypatch.setattr(sharing, "_WORK_OF_A_WORKGROUP", 1)


@pytest.mark.slow
def test_values_are_right_on_any_number_of_threads(compiler, any_work_is_shared):
    for count in (1, 6, 7, 64):
        with with_threads(count) as runner:
            assert failures(compiler, runner, best_configs(NAMES)) == {}


def test_one_workgroup_has_all_the_work_only_on_one_thread(
    compiler, runner, monkeypatch, any_work_is_shared
):
    monkeypatch.setattr(Loops, "workgroup_coordinates", lambda code, grid: [0] * len(grid))
    configs = best_configs(["softmax_9x40_f32"])
    assert failures(compiler, runner, configs) == {}
    with with_threads(3) as three:
        (reason,) = failures(compiler, three, configs).values()
    assert "elements are wrong" in reason


@pytest.mark.parametrize(
    "name",
    [
        "matmul_512x1536x384_f32_const",
        "conv2d_nhwc_1x224x224x3_64x7x7_s2_p3_f32_const",
        "quantized_conv2d_nhwc_1x56x56x64_128x3x3_s2_p1_ui8_i8_ui8_const",
        "attention_1x12x512x512x64_f32",
        "depthwise_conv2d_nhwc_1x112x112x144_3x3_p1_f32_const",
    ],
)
def test_the_shares_are_even(name, monkeypatch):
    found, emit_grid = [], sharing.Sharing.emit_grid
    monkeypatch.setattr(
        sharing.Sharing, "emit_grid", lambda own, *rest: found.append(own) or emit_grid(own, *rest)
    )
    operation = Operation.parse(name)
    program_for(Dispatch(operation, candidates(operation, CPU)[0].config), CPU)
    (own,) = found
    for threads, efficiency in {2: 0.9, 8: 0.8, 16: 0.7, 64: 0.4}.items():
        assert own.most >= threads
        assert 1 / (threads * own.time(own.grid(threads))) >= efficiency
