"""Convolutions, constant weights and fused epilogues, on every recipe."""

import random

import numpy as np
import pytest
from support import CPU, failures

from profiler import Dispatch, Operation, ProfilerError
from profiler.backends.registry import resolve_target, runtime_for
from profiler.generators.configs import candidates
from profiler.measure.kernel import Kernel
from profiler.measure.verify import OperationWorkload, mismatch
from profiler.operations.epilogues import ACTIVATIONS, STEPS
from profiler.recipes.config import DEFAULT_CONFIG
from profiler.recipes.programs import program_for
from profiler.search.loading import load
from profiler.toolchain.compiler import CompileOptions, Compiler
from profiler.workflows.commands import benchmark_flags

TYPES = ["f32", "f16_f32", "i8_i32", "f32", "bf16", "i32", "f64", "f32"]


def random_operation(seed):
    pick = random.Random(seed)
    types = TYPES[seed // 2 % len(TYPES)]
    steps = [
        step for step in STEPS if step not in ACTIVATIONS or types not in ("i8_i32", "i32", "f64")
    ]
    suffix = "_".join(["", *["const"] * (seed % 3 > 0), *pick.sample(steps, pick.randint(1, 3))])

    def sizes(*limits):
        return "x".join(str(pick.randint(low, high)) for low, high in limits)

    if seed % 2:
        kind = pick.choice(["matmul_", "batch_matmul_3x"])
        return Operation.parse(f"{kind}{sizes((1, 70), (1, 70), (1, 900))}_{types}{suffix}")
    layout = ("nhwc", "nchw")[seed // 2 % 2]
    image, filters = sizes((1, 2), (7, 20), (7, 20), (7, 40)), sizes((1, 40), (1, 3), (1, 3))
    window = f"s{sizes((1, 3), (1, 2))}_p{sizes((0, 2), (0, 2))}_d{sizes((1, 2), (1, 2))}"
    return Operation.parse(f"conv2d_{layout}_{image}_{filters}_{window}_{types}{suffix}")


def one_of_each_form(operation, target, seed):
    found = [candidate.config for candidate in candidates(operation, target)]
    random.Random(seed).shuffle(found)
    return list({config.form: config for config in found}.values())


def test_every_form_is_right(compiler, runner):
    operations = {seed: random_operation(seed) for seed in range(14)}
    assert all(Operation.parse(each.name) == each for each in operations.values())
    configs = {op: [DEFAULT_CONFIG, *one_of_each_form(op, CPU, s)] for s, op in operations.items()}
    assert failures(compiler, runner, configs) == {}


def test_the_exported_function_takes_ordinary_weights(compiler, runner):
    operation = Operation.parse("matmul_20x50x30_f32t_f32n_f32t_const_bias")
    program = program_for(Dispatch(operation, candidates(operation, CPU)[0].config), CPU, "main")
    assert program.preparation
    (build,) = compiler.build([program])
    case = OperationWorkload(operation).cases()[1]
    outputs = runner.call(Kernel(compiler.cache.path(build), "main"), case.inputs)
    assert mismatch(case, outputs) == ""
    x, weights, bias = case.inputs
    np.testing.assert_allclose(outputs[0], x @ weights.T + bias, atol=1e-5)


def test_cuda_compiles_convolutions_with_their_configs(tmp_path):
    target = resolve_target(cuda_arch="sm_80")
    operation = Operation.parse("conv2d_nchw_1x16x14x14_32x3x3_p1_f16_f32_const_bias_relu")
    best = {each.config.form: each.config for each in reversed(candidates(operation, target))}
    programs = [program_for(Dispatch(operation, config), target) for config in best.values()]
    builds = Compiler(tmp_path, target, CompileOptions(jobs=1)).build(programs)
    assert [build.reason for build in builds] == [""] * 4


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("conv2d_nhwc_1x4x4x3_8x5x5_f32", "does not fit"),
        ("conv2d_nhwc_1x4x4x3_8x3x3_s0_f32", "must be positive"),
        ("conv2d_4x4x3_f32", "conv2d_nhwc_1x56x56x64"),
        ("matmul_4x4x4_i32_gelu", "floating-point"),
    ],
)
def test_bad_names_are_explained(name, cause):
    with pytest.raises(ProfilerError, match=cause):
        Operation.parse(name)


def test_loaded_weights_are_packed_once_and_followed_when_they_change(compiler):
    operation = Operation.parse("matmul_20x50x30_f32t_f32n_f32t_const_bias")
    program = program_for(Dispatch(operation, candidates(operation, CPU)[0].config), CPU, "main")
    x, weights, bias = operation.sample_arguments()
    kernel, bound = (load(operation, program, compiler, None, given) for given in ([], [weights]))
    before = x @ weights.T + bias
    np.testing.assert_allclose(kernel(x, weights, bias), before, atol=1e-5)
    weights[3, 4] += 1
    np.testing.assert_allclose(kernel(x, weights, bias), x @ weights.T + bias, atol=1e-5)
    np.testing.assert_allclose(bound(x, bias), before, atol=1e-5)
    flags = benchmark_flags(operation, runtime_for(CPU, None), program.mlir)
    assert "--function=main_prepared" in flags
    assert "--input=50x30xf32=1" not in flags


@pytest.mark.slow
def test_windows_of_one_step_leave_the_rest_of_the_image_unread(compiler, runner):
    names = [
        "conv2d_nhwc_1..3x2x2x16_16x3x3_s2_p1_f32_const",
        "conv2d_nchw_1x8x5x9_8x3x2_s4x2_f32",
        "avg_pool2d_nhwc_1x4x4x8_3x3_s2_f32",
    ]
    operations = map(Operation.parse, names)
    configs = {each: [DEFAULT_CONFIG, *one_of_each_form(each, CPU, 0)] for each in operations}
    assert failures(compiler, runner, configs) == {}
