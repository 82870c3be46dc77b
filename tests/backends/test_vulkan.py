"""The code path of GPUs, on a real driver."""

import numpy as np
import pytest
from support import cli, failures, needs_vulkan

import profiler
from profiler.backends.registry import resolve_target, runtime_for
from profiler.generators.configs import candidates
from profiler.measure.runner import Runner
from profiler.toolchain.compiler import CompileOptions, Compiler

VULKAN = resolve_target("vulkan")


@needs_vulkan
@pytest.mark.slow
def test_configs_verify(tmp_path):
    names = [
        "matmul_64x128x96_f32",
        "matmul_1x37x19_f32t_f32n_f32t",
        "batch_matmul_3x33x65x17_f32n_f32t_f32t",
    ]
    configs = {
        operation: [each.config for each in candidates(operation, VULKAN)[:40:13]]
        for operation in map(profiler.Operation.parse, names)
    }
    with Runner(runtime_for(VULKAN, None)) as runner:
        assert failures(Compiler(tmp_path, VULKAN, CompileOptions(jobs=1)), runner, configs) == {}


@needs_vulkan
@pytest.mark.slow
def test_a_winner_loads(tmp_path):
    (result,) = profiler.tune(
        "matmul_64x64x64_f32", device="vulkan", budget=1, generated_dir=tmp_path
    )
    lhs, rhs = np.random.default_rng(0).random((2, 64, 64), np.float32)
    np.testing.assert_allclose(result.load()(lhs, rhs), lhs @ rhs, rtol=1e-5)


def test_other_types_are_refused(tmp_path):
    assert (
        "only f32" in cli(tmp_path, "generate", "--device=vulkan", "--dtype=f16", status=2).stderr
    )
