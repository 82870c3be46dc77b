"""All that can be shown of CUDA without a GPU."""

import random
from collections import defaultdict
from dataclasses import replace

import pytest
from support import cli

from profiler import Config, Dispatch, Operation, ProfilerError
from profiler.backends.cuda.architectures import ARCHITECTURES
from profiler.backends.registry import resolve_target
from profiler.generators.configs import candidates, promising
from profiler.recipes.base import recipe_of
from profiler.recipes.config import DEFAULT_CONFIG
from profiler.recipes.gpu.cuda_tiling import shared_bytes
from profiler.recipes.gpu.kernel import ExplicitCudaRecipe
from profiler.recipes.programs import program_for
from profiler.results.tuned_json import described_target, target_of
from profiler.toolchain.compiler import CompileOptions, Compiler
from profiler.toolchain.machine_code import find_ptxas

SM_80 = resolve_target(cuda_arch="sm_80")
MMA = Config.of(
    "mma", wm=64, wn=64, sm=32, sn=32, kr=32, promote="both", pipeline="vector_distribute"
)
SIMT = Config.of("simt", wm=64, wn=64, tm=4, tn=4, kr=16, promote="both")
HALF = Operation.parse("matmul_128x128x128_f16_f32")


def build(folder, target, dispatches):
    programs = [program_for(dispatch, target) for dispatch in dispatches]
    return Compiler(folder, target, CompileOptions(jobs=1)).build(programs)


def check(dispatch, built, target):
    assert not built.failure, (dispatch.name, built.reason)
    assert built.facts["threads"] == recipe_of(dispatch.config).threads(dispatch.config), (
        dispatch.name
    )
    is_explicit = isinstance(recipe_of(dispatch.config), ExplicitCudaRecipe)
    assert is_explicit or built.facts["shared_bytes"] <= shared_bytes(dispatch), dispatch.name
    assert bool(built.facts["mma"]) == (dispatch.config.recipe in ("mma", "pipelined"))
    assert bool(built.facts["wgmma"]) == (dispatch.config.recipe in ("wgmma", "tma"))
    if find_ptxas():  # It gives these only for PTX that it accepts.
        assert 0 < built.facts["registers"] <= 255
        assert 0 < built.facts["occupancy"] <= 100
        assert not is_explicit or built.facts["stack_bytes"] == built.facts["spill_bytes"] == 0, (
            dispatch.name
        )


@pytest.mark.parametrize(
    ("arch", "name"),
    [
        ("sm_80", "matmul_256x512x128_f16"),
        ("sm_90a", "matmul_100x90x70_f16t_f16n_f32t"),
        ("sm_90a+ptx85", "matmul_100x96x72_bf16t_bf16n_f32t_bias"),
        ("sm_86", "matmul_97x64x131_bf16n_bf16t_f32t"),
        ("sm_89", "batch_matmul_3x65x128x64_f16n_f16n_f32t"),
        ("sm_120", "matmul_splitk_64x50x1000_f16_f32"),
        ("sm_90", "matmul_1x512x256_f16t_f16n_f32t"),
        ("sm_80", "batch_matmul_1x33x1x40_f32"),
        ("sm_80", "matmul_64x64x64_bf16"),
        ("sm_80", "matmul_67x64x50_i8"),
        ("sm_90", "matmul_splitk_32x32x512_f64"),
        ("sm_80", "matmul_1x1x1_i32"),
    ],
)
def test_each_form_compiles_as_it_says(arch, name, tmp_path):
    target, operation, forms = (
        resolve_target(cuda_arch=arch),
        Operation.parse(name),
        defaultdict(list),
    )
    for candidate in candidates(operation, target, slices=(3,)):
        config = candidate.config
        forms[config.recipe, config.word("pipeline"), config.word("promote")].append(config)
    chosen = [random.Random(0).choice(configs[:40]) for configs in forms.values()]
    dispatches = [Dispatch(operation, config) for config in chosen]
    assert dispatches
    for dispatch, built in zip(dispatches, build(tmp_path, target, dispatches), strict=True):
        check(dispatch, built, target)


def test_every_knob_changes_the_ptx(tmp_path):
    changes = [{"wm": 32}, {"wn": 32}, {"kr": 64}, {"slices": 2}]
    configs = [base.but(**change) for base in (MMA, SIMT) for change in [{}, *changes]]
    configs += [MMA.but(sm=16), MMA.but(sn=16), MMA.but(pipeline="tile_and_fuse")]
    configs += [SIMT.but(tm=2), SIMT.but(tn=2), SIMT.but(promote="")]
    builds = build(tmp_path, SM_80, [Dispatch(HALF, config) for config in configs])
    assert len({built.fingerprint for built in builds} - {""}) == len(configs)


@pytest.mark.parametrize(
    ("config", "rule"),
    [
        (SIMT.but(threads=2048), "at most 1024 threads"),
        (SIMT.but(tm=1, tn=2), "at most 1024 threads"),
        (MMA.but(threads=64), "exactly 128 threads"),
        (MMA.but(sk=2, threads=256), "must not split K"),
        (MMA.but(threads=112), "whole warps"),
        (MMA.but(sm=24), "whole number of subgroup"),
        (MMA.but(kr=1024), "shared memory"),
    ],
)
def test_what_iree_would_miscompile_is_refused_with_its_rule(config, rule):
    with pytest.raises(ProfilerError, match=rule):
        program_for(Dispatch(HALF, config), SM_80)


def test_a_batch_may_be_longer_than_a_grid_s_third_dimension():
    found = candidates(Operation.parse("batch_matmul_70000x16x16x16_f16_f32"), SM_80)
    assert {"mma", "simt", "pipelined"} <= {each.config.recipe for each in found}


@pytest.mark.slow
def test_the_best_kernels_for_large_shapes_keep_to_their_registers(tmp_path):
    target = resolve_target(cuda_arch="sm_90a+ptx85")
    names = [
        "4096x4096x4096_bf16_bias_gelu",
        "1000x4096x4100_f16_f32",
        "2048x2048x2048_i8",
        "2048x2048x2048_tf32",
        "16x11008x4096_f16",
    ]
    best = (promising(Operation.parse(f"matmul_{name}"), target, limit=7)[1:] for name in names)
    dispatches = [
        d for own in best for d in own if isinstance(recipe_of(d.config), ExplicitCudaRecipe)
    ]
    for dispatch, built in zip(dispatches, build(tmp_path, target, dispatches), strict=True):
        check(dispatch, built, target)


def test_only_dispatches_are_repeated_and_constants_are_padded_ahead():
    ragged = Dispatch(Operation.parse("matmul_100x90x70_f16_f32_const"), MMA)
    program = program_for(ragged, SM_80)
    assert (program.repeats > 1, bool(program.preparation)) == (True, True)
    assert "tensor.pad" not in program.mlir
    padded_image = Operation.parse("conv2d_nhwc_1x8x8x16_16x3x3_p1_f16_f32")
    assert program_for(Dispatch(padded_image, DEFAULT_CONFIG), SM_80).repeats == 1


def test_limits_hold_for_edited_mlir_too(tmp_path):
    program = program_for(Dispatch(HALF, SIMT), SM_80)
    edited = replace(program, mlir=program.mlir.replace("[256, 1, 1]", "[64, 32, 1]"), evidence=())
    (built,) = Compiler(tmp_path, SM_80, CompileOptions(jobs=1)).build([edited])
    assert "at most 1024 threads" in built.reason


@pytest.mark.parametrize(
    ("arch", "kernel", "percent"),
    [("sm_80", (256, 0, 32), 100), ("sm_80", (256, 0, 128), 25), ("sm_86", (128, 49152, 32), 17)],
)
def test_occupancy(arch, kernel, percent):
    assert ARCHITECTURES[arch].occupancy_percent(*kernel) == percent


def test_other_architectures_get_what_runs_there_or_are_refused_by_name():
    assert resolve_target(cuda_arch="sm_100").arch == "sm_90"
    with pytest.raises(ProfilerError, match="'sm_75' is not supported"):
        resolve_target(cuda_arch="sm_75")


@pytest.mark.parametrize("arch", ["sm_90", "sm_90a", "sm_90a+ptx85"])
def test_a_tuned_file_keeps_hopper_s_features(arch):
    target = resolve_target(cuda_arch=arch)
    assert target_of(described_target(target)).features == target.features


def test_the_old_spellings_compile_and_show_a_table(tmp_path):
    old = [
        "--iree-hal-target-backends=cuda",
        "--iree-hal-cuda-llvm-target-arch=sm_90",
        "--use-mma-sync",
    ]
    cli(tmp_path, "generate", *old, "--problem-m=64", "--dtype=f16", "--max-configs=2")
    lines = cli(tmp_path, "compile", *old).stdout.splitlines()
    assert lines[1].split()[:3] == ["Config", "Threads", "Shared(B)"]
    assert lines[-1] == "3 dispatches: 3 compiled, 0 cached, 0 failed."
    assert "sm_90" in cli(tmp_path, "compile", "--cuda-arch=sm_80", status=2).stderr
