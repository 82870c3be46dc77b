"""Layers that are fused into one kernel, on their own and in models."""

import random
from dataclasses import replace

import numpy as np
import pytest
from bounds_support import check_bounds
from model_support import assert_close, built, node, onnx_model, reals, source_outputs
from support import CPU, failures

from profiler import Operation, ProfilerError
from profiler.backends.registry import runtime_for
from profiler.generators.configs import candidates
from profiler.measure.runner import Runner
from profiler.recipes.config import DEFAULT_CONFIG
from profiler.recipes.cpu import sharing
from profiler.recipes.cpu.fused import FusedLayers

NAMES = [
    "chain_1..3x9x11x5_f32_pw37_bias_relu_dw3x3_s2_p1_d1_bias_silu_pw19_bias_add",
    "chain_2x12x7x3_f32_pw20_dw3x2_s1_p2x0x1x1_d2_scale_mul",
    "chain_1x13x8x17_f32_dw1x5_s3x1_p0x2_d1_relu_pw70_gelu",
    "chain_1..70x9_f32_pw50_bias_gelu_pw18_bias_add",
    "chain_1x6x7x5_bf16_pw9_relu_dw3x3_s1_p1_d1_pw3",
]


@pytest.mark.parametrize("threads", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_chains_are_right_and_stay_in_bounds(compiler, monkeypatch, threads):
    check_bounds(monkeypatch)
    monkeypatch.setattr(sharing, "_WORK_OF_A_WORKGROUP", 1)
    configs = {}
    for name in NAMES[: 1 if threads == 1 else None]:
        operation = Operation.parse(name)
        assert operation.name == name
        config = random.Random(threads).choice(candidates(operation, CPU)).config
        configs[operation] = [config.but(strip=min(config["strip"], 11))]
        configs[operation] += [DEFAULT_CONFIG] if threads > 1 else []
    runtime = runtime_for(CPU, None)
    cpus = runtime.cpus * threads
    with Runner(replace(runtime, driver="local-task", cpus=cpus, pinned=False)) as runner:
        assert failures(compiler, runner, configs) == {}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("chain_1x8x8x4_f32_dw3x3_dw3x3", "with a pw layer on either side"),
        ("chain_8x4_f32_pw8_add_pw4", "only the last layer"),
        ("chain_8x4_f32_dw3x3_pw4", "Write it as chain_"),
    ],
)
def test_bad_chains_are_explained(name, cause):
    with pytest.raises(ProfilerError, match=cause):
        Operation.parse(name)


def test_fusing_is_guessed_only_where_it_keeps_much_in_cache():
    def is_guessed(name):
        target = replace(CPU, cache_bytes=(32 << 10, 1 << 20, 32 << 20))
        return FusedLayers().is_worth_guessing(Operation.parse(name), target)

    assert is_guessed("chain_1x56x56x24_f32_pw144_dw3x3_p1_pw24")
    assert not is_guessed("chain_1x7x7x24_f32_pw144_dw3x3_p1_pw24")
    assert not is_guessed("chain_1500x384_f32_pw1536_pw384")


@pytest.mark.slow
def test_models_fuse_layers_that_feed_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr(FusedLayers, "is_worth_guessing", lambda *_: True)
    slides = {"group": 12, "pads": [1] * 4}
    nodes = [
        node("Conv", "x widen bias", "wide"),
        node("Clip", "wide low high", "clipped"),
        node("Conv", "clipped taps bias", "slid", **slides),
        node("HardSwish", "slid", "bent"),
        node("Conv", "bent narrow", "thin"),
        node("Add", "thin x", "block"),
        # This layer's result is an output too, so only the two after it are fused.
        node("Conv", "block widen", "shared"),
        node("Conv", "shared taps", "slid_again", **slides),
        node("Conv", "slid_again narrow", "y"),
        node("Gemm", "rows up bias", "hidden", transB=1),
        node("Tanh", "hidden", "squashed"),
        node("MatMul", "squashed down", "mlp"),
        # A transpose mixes up the rows and the channels here.
        node("MatMul", "square mixer", "mixed"),
        node("Transpose", "mixed", "turned"),
        node("MatMul", "turned mixer", "apart"),
    ]
    shapes = {"widen": (12, 4, 1, 1), "bias": (12,), "taps": (12, 1, 3, 3), "narrow": (4, 12, 1, 1)}
    shapes |= {"up": (12, 5), "down": (12, 7), "mixer": (6, 6)}
    weights = {name: reals(*shape) for name, shape in shapes.items()}
    weights |= {"low": np.float32(-0.5), "high": np.float32(0.5)}
    arrays = {"x": reals(2, 4, 6, 7), "rows": reals(30, 5), "square": reals(6, 6)}
    inputs = arrays | {"x": (np.float32, ["n", 4, 6, 7]), "rows": (np.float32, ["m", 5])}
    outputs = ["y", "shared", "mlp", "apart"]
    path = onnx_model(tmp_path / "model.onnx", nodes, inputs, weights, outputs)
    result = built(path, tmp_path, dims={"n": "1..3", "m": "1..40"})
    chains = [Operation.parse(op.name) for op in result.ops if op.name.startswith("chain")]
    widths = sorted([layer.width for layer in chain.layers] for chain in chains)
    assert widths == [[12, 4], [12, 7], [12, 12, 4]]
    assert_close(list(result.load()(*arrays.values())), source_outputs(path, **arrays))
