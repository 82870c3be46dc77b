"""The quantised kinds, on each set of instructions."""

import random
from dataclasses import replace

import pytest
from model_support import best_config, iree_compile
from support import CPU, failures

from profiler import Dispatch, Operation
from profiler.backends.registry import resolve_target
from profiler.core.errors import ProfilerError
from profiler.generators.configs import candidates
from profiler.recipes.config import DEFAULT_CONFIG
from profiler.recipes.cpu.microkernels import MICRO_KERNELS
from profiler.recipes.cpu.microkernels.portable import Widening
from profiler.recipes.programs import program_for
from profiler.toolchain.compiler import CompileOptions, Compiler

NAMES = [
    "quantized_matmul_1..19x37x70_ui8_i8_f32_const_bias_gelu",
    "quantized_batch_matmul_3x13x21x31_i8_ui8_i32_zp",
    "quantized_conv2d_nhwc_1..2x9x11x3_20x3x3_s2_p1_ui8_ui8_ui8_zp_const_bias_add",
    "quantized_conv2d_nhwc_1x8x8x8_32x2x2_d2_g2_i8_i8_i8_zp_const",
    "quantized_conv1d_nwc_1x21x8_9x3_ui8_i8_i32",
    "quantized_depthwise_conv2d_nhwc_1x9x9x21_3x3_s2_p1_ui8_i8_ui8_zp_const_bias",
    "block_matmul_1..9x21x128_i8_ui4_b64_zp_bias",
    "block_matmul_3x40x64_i8_i8_b32",
    "block_matmul_5x17x96_f32_i4_b32_zpf32",
    "block_matmul_1x33x128_f32_ui8_b128_zp",
    "block_matmul_1..7x21x576_f32_ui4_b32_sbf16_rms_norm_rounded_gated_bias_silu",
    "block_matmul_131x9x32_f32_i8_b16_zp_sf16_layer_norm_rounded",
    "block_matmul_3x19x64_f32_ui4_b32_zp_layer_norm_gated",
    "dynamic_quantize_1..5x37_f32",
    "block_quantize_7x32_f32",
    "max_pool2d_nhwc_1x7x7x9_3x3_s2_p1_ui8",
]
OPERATIONS = list(map(Operation.parse, NAMES))
INSTRUCTIONS = {
    "icelake-server": ("vpdpbusd", "vpdpbusd"),
    "alderlake": ("vpdpbusd", "vpdpbusd"),
    "skylake-avx512": ("vpmaddwd", "vpmaddubsw"),
    "haswell": ("vpmaddwd", "vpmaddubsw"),
    "cortex-a76": ("sdot", "sdot"),
}


def any_config(operation, target):
    return random.Random(operation.name).choice(candidates(operation, target)).config


def test_each_kind_is_right_as_iree_compiles_it_and_as_we_do(compiler, runner):
    assert [Operation.parse(each.name) for each in OPERATIONS] == OPERATIONS
    configs = {each: [DEFAULT_CONFIG, any_config(each, CPU)] for each in OPERATIONS}
    assert failures(compiler, runner, configs) == {}


@pytest.mark.skipif("avx2" not in CPU.features, reason="it needs AVX2")
def test_winograd_in_integers_is_exact(tmp_path, runner):
    target = resolve_target(cpu_arch="avx2")
    names = ["1..2x7x9x11_21x3x3_p1_ui8_ui8_i32_zp_const", "1x4x4x912_8x3x3_ui8_i8_i32_const"]
    operations = [f"quantized_conv2d_nhwc_{name}" for name in names]
    configs = {
        Operation.parse(name): [best_config(name, "integer_winograd", target)]
        for name in operations
    }
    assert failures(Compiler(tmp_path, target, CompileOptions(jobs=1)), runner, configs) == {}


@pytest.mark.slow
@pytest.mark.parametrize("arch", [*INSTRUCTIONS, "cortex-a72"])
def test_the_kernels_of_other_processors_are_exact_in_plain_ops(
    tmp_path, runner, monkeypatch, arch
):
    for each in MICRO_KERNELS:
        if each.features:
            monkeypatch.setattr(each, "multiply_add", Widening.multiply_add)
            monkeypatch.setattr(each, "scaled", Widening.scaled)
    target = replace(resolve_target(cpu_arch=arch), arch="host")
    configs = {each: [any_config(each, target)] for each in OPERATIONS[:8]}
    assert failures(Compiler(tmp_path, target, CompileOptions(jobs=1)), runner, configs) == {}


@pytest.mark.slow
@pytest.mark.parametrize("arch", INSTRUCTIONS)
def test_each_processor_gets_its_own_instruction(tmp_path, arch):
    target = resolve_target(cpu_arch=arch)
    for name, wanted in zip((NAMES[4], NAMES[7]), INSTRUCTIONS[arch], strict=True):
        operation, dumps = Operation.parse(name), tmp_path / name
        program = program_for(Dispatch(operation, any_config(operation, target)), target)
        (tmp_path / "in.mlir").write_text(program.mlir)
        flags = (*program.flags, f"--iree-hal-dump-executable-intermediates-to={dumps}")
        iree_compile(tmp_path, "in.mlir", *flags, "-o", "out.vmfb")
        assert wanted in "".join(path.read_text() for path in dumps.glob("*.s"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("quantized_matmul_4x4x40000_ui8_i8_i32", "may not fit"),
        ("quantized_matmul_4x4x4_f32", "ui8_i8_f32"),
        ("block_matmul_1x8x48_f32_ui4_b32", "must divide K"),
    ],
)
def test_bad_names_are_explained(name, cause):
    with pytest.raises(ProfilerError, match=cause):
        Operation.parse(name)
