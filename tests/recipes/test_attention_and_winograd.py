"""The recipes that have loops of their own, with tiles and blocks that divide nothing."""

from support import CPU, failures

from profiler import Config, Operation

LANES = CPU.vector_bytes // 4


def test_flash_is_right_across_blocks_groups_and_masks(compiler, runner):
    flash = Config.of("flash", mr=3, nr=LANES, kr=2, kc=2 * LANES)
    configs = {
        "attention_2x4x11x75x10_kv2_v19_f32_mask": flash.but(gb=3),
        "attention_1x2x1..7x1..40x9_f32_causal_safe": flash.but(few=2, gm=2),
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
