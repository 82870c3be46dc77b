"""The recipes that have loops of their own, with tiles and blocks that divide nothing."""

import numpy as np
from support import CPU, failures

from profiler import Config, Dispatch, Operation
from profiler.measure.kernel import Kernel
from profiler.recipes.config import DEFAULT_CONFIG
from profiler.recipes.programs import program_for

LANES = CPU.vector_bytes // 4


def test_flash_is_right_across_blocks_groups_and_masks(compiler, runner):
    flash = Config.of("flash", mr=3, nr=LANES, kr=2, kc=2 * LANES)
    configs = {
        "attention_2x4x11x75x10_kv2_v19_f32_mask": flash.but(gb=3),
        "attention_1x2x1..7x1..40x9_f32_causal_safe": flash.but(few=2, gm=2),
        "attention_1x2x8x250..300x4_kv1_f32_mask_safe": flash.but(gm=2),
        "attention_1x3x2x37x20_kv1_v140_f32_causal": flash.but(few=2, gb=2),
    }
    assert failures(compiler, runner, {Operation.parse(k): [v] for k, v in configs.items()}) == {}


def test_winograd_is_right_on_ragged_tiles_channels_and_filters(compiler, runner):
    winograd = Config.of("winograd", mr=3, nr=LANES, kr=4, nc=2 * LANES, strip=2)
    configs = {
        "conv2d_nhwc_1..2x11x6x9_37x3x3_p1_f32_const_bias_relu": winograd.but(tile=4, gb=3),
        "conv2d_nchw_1x17x7x9_35x3x3_p0x2x1x0_f32_const_add": winograd.but(tile=2, gn=2),
    }
    assert failures(compiler, runner, {Operation.parse(k): [v] for k, v in configs.items()}) == {}


def test_safe_attention_zeroes_a_hidden_row_and_keeps_a_nan(compiler, runner):
    operation = Operation.parse("attention_1x1x3x5x4_f32_mask_safe")
    query, key, value, mask = operation.sample_arguments()
    query[0, 1, 0, 2], mask[0, 0] = np.nan, -np.inf
    flash = Config.of("flash", mr=2, nr=LANES, kr=1, kc=LANES)
    configs = DEFAULT_CONFIG, flash, flash.but(few=3)
    programs = [program_for(Dispatch(operation, each), CPU) for each in configs]
    for program, build in zip(programs, compiler.build(programs), strict=True):
        kernel = Kernel(compiler.cache.path(build), program.function)
        hidden, spoiled, other = runner.call(kernel, [query, key, value, mask])[0][0]
        assert (hidden == 0).all()
        assert np.isnan(spoiled).all()
        assert np.isfinite(other).all()


def test_queries_in_lanes_and_slices_of_keys_are_right(compiler, runner):
    across = Config.of("flash_transposed", mr=3, nr=2 * LANES, kr=2, kc=7)
    sliced = across.but(few=2, split=1)
    flash = Config.of("flash", mr=2, nr=LANES, kr=1, kc=LANES, few=2, split=1, gb=3)
    configs = {
        "attention_2x4x27x45x10_kv2_v19_f32": across.but(gb=2, gm=2),
        "attention_1x2x1..7x1..40x9_f32_causal_safe": sliced.but(gm=2),
        "attention_2x7x2x75x20_kv1_f32_mask": flash,
        "cached_attention_2x6x1..20x30x12_kv2_r8_w9_f32_capped": sliced.but(gb=3),
        "cached_attention_1x2x19x24x4_w3_f32": sliced,
        "cached_attention_1x2x1..3x1..40x16_r16_f16_f32": sliced.but(nr=LANES),
    }
    configs = {Operation.parse(name): [config] for name, config in configs.items()}
    configs[Operation.parse("cached_attention_2x4x3x9x6_kv2_r4_w4_bf16_f32")] = [DEFAULT_CONFIG]
    assert failures(compiler, runner, configs) == {}
