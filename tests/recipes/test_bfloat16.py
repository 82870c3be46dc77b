"""The micro-kernels on pairs of bf16: emulated for their values, compiled for their assembly."""

import random

import pytest
from model_support import iree_compile
from support import CPU, failures

from profiler import Config, Dispatch, Operation, ProfilerError
from profiler.backends.registry import resolve_target
from profiler.generators.configs import candidates
from profiler.recipes.cpu.microkernels.bfloat16 import EmulatedPairs
from profiler.recipes.programs import program_for

NAMES = [
    "matmul_1..9x37x50_bf16_f32_const_bias_gelu",
    "matmul_13x21x75_bf16n_bf16n_f32t",
    "batch_matmul_2x9x35x41_bf16",
    "conv2d_nhwc_1x7x9x6_21x3x3_s2_p1_bf16_f32_const_bias_relu",
    "conv2d_nhwc_1x9x8x3_19x3x3_s2_p1_bf16_f32_const_bias",
    "attention_1x2x1..7x39x10_kv1_v19_bf16_f32_causal",
    "attention_2x2x37x41x6_bf16_f32",
    "chain_1..2x9x11x6_bf16_pw38_bias_relu_dw3x3_s2_p1_d1_bias_silu_pw19_bias_add",
    "chain_1..70x10_bf16_pw50_bias_gelu_pw17",
]


@pytest.mark.slow
def test_pairs_are_right_emulated_and_with_the_hosts_instruction(compiler, runner, monkeypatch):
    monkeypatch.setattr(EmulatedPairs, "rate", 1)
    configs = {}
    for operation in map(Operation.parse, NAMES):
        assert Operation.parse(operation.name) == operation
        found = [each.config for each in candidates(operation, CPU) if each.config.word("micro")]
        random.Random(0).shuffle(found)
        kinds = {(each.word("micro"), each.recipe.startswith("flash_")): each for each in found}
        configs[operation] = list(kinds.values())
    assert failures(compiler, runner, configs) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "name", "instruction"),
    [
        ("znver4", "matmul_48x128x64_bf16_f32_const", "vdpbf16ps"),
        ("neoverse-v1", "matmul_48x96x64_bf16_f32_const", "bfmmla"),
        ("neoverse-v1", "quantized_matmul_48x96x64_i8_i8_i32_const", "smmla"),
    ],
)
def test_the_cost_model_takes_the_instruction(tmp_path, arch, name, instruction):
    target, operation = resolve_target(cpu_arch=arch), Operation.parse(name)
    program = program_for(Dispatch(operation, candidates(operation, target)[0].config), target)
    (tmp_path / "in.mlir").write_text(program.mlir)
    dump = "--iree-hal-dump-executable-intermediates-to=."
    iree_compile(tmp_path, "in.mlir", *program.flags, dump, "-o", "out.vmfb")
    assert f"\t{instruction}\t" in "".join(path.read_text() for path in tmp_path.glob("*.s"))


def test_the_emulation_is_never_proposed():
    found = candidates(Operation.parse(NAMES[0]), resolve_target(cpu_arch="avx2"))
    assert {each.config.word("micro") for each in found} == {""}


@pytest.mark.parametrize(
    ("name", "recipe", "micro", "cause"),
    [
        ("matmul_8x8x8_bf16", "blocked", "vdpbf16ps", "fma or bf16_emulated for bf16 on avx2"),
        ("matmul_8x8x9_bf16", "blocked", "bf16_emulated", "need more packing"),
        ("conv2d_nhwc_1x5x5x3_8x3x3_bf16", "direct", "bf16_emulated", "multiple of 2 channels"),
    ],
)
def test_a_micro_kernel_that_does_not_fit_is_refused(name, recipe, micro, cause):
    config = Config.of(recipe, mr=2, nr=8, kr=1, nc=8, kc=30, pack="rhs", micro=micro)
    with pytest.raises(ProfilerError, match=cause):
        program_for(Dispatch(Operation.parse(name), config), resolve_target(cpu_arch="avx2"))
