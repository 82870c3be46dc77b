"""Windows of any rank and size, norms over pixels, and resizing: right, and within bounds."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from bounds_support import check_bounds
from support import CPU, failures

from profiler import Operation, ProfilerError
from profiler.generators.configs import candidates
from profiler.recipes.stock import stock_config
from profiler.toolchain.compiler import CompileOptions, Compiler

KERNELS = {
    "conv2d_nhwc_1x1..20x1..23x9_16x3x3_p1_f32_const_bias_add": "winograd direct",
    "conv2d_nhwc_1..2x3..9x3..9x8_5x3x3_p2x1x0x2_wrap_f32_const": "winograd",
    "conv1d_nwc_1..2x1..300x8_16x7_p9_d3_f32_const": "direct",
    "conv2d_nhwc_1..2x2..20x2..23x19_3x3x3_p1_reflect_f32_const_bias_add": "window_dot",
    "conv1d_nwc_1x7..300x32_1x7_d1_f32_const_tanh": "window_dot",
    "conv2d_nchw_2x5x13x11_2x3x2_s2x1_p2_d2_f32": "window_dot",
    "conv3d_ndhwc_1x3x5x6x16_2x3x3x3_p1_f32_const": "window_dot",
    "conv3d_ndhwc_2x3x5x6x4_16x3x3x3_p1_reflect_f32_const": "winograd direct stock",
    "conv3d_ndhwc_1x1..5x2..7x3x8_32x2x3x3_s2x1x2_p1_g2_f32": "direct stock",
    "conv2d_transpose_nhwc_1x1..9x1..9x16_64x3x3_s2_p1x1x0x0_f32_const_bias": "direct",
    "conv1d_transpose_nwc_1x1..40x5_1x20_s5_f32_const": "direct",
    "conv3d_transpose_ndhwc_2x2x3x4x8_16x2x3x2_s2_f32_const_add": "direct",
    "conv2d_transpose_nhwc_1x1..9x5x6_48x4x3_s2_p1_g3_f32_const_bias_add": "direct",
    "conv1d_transpose_nwc_2x9x10_8x7_s3_p2_g2_f32": "direct",
    "conv3d_transpose_ndhwc_1x2x3x4x8_16x3x3x2_s2_g2_f32_const": "direct",
    "conv2d_transpose_nhwc_1..2x1..5x1..9x19_19x4x5_s2x3_p1_g19_f32_const_add": "channelwise",
    "conv2d_transpose_nhwc_1x3x4x8_8x2x2_s3_p0x0x-1x-2_g8_f32": "channelwise",
    "conv1d_transpose_nwc_1x2..30x16_16x12_s2_p5_g16_f32_const": "channelwise",
    "conv3d_transpose_ndhwc_1x2x3x4x8_8x3x3x3_s2_p1_g8_f32_const": "channelwise",
    "depthwise_conv2d_nhwc_1x1..9x1..20x19_3x3_s2_p1_f32_const": "channelwise",
    "max_pool3d_ndhwc_1x2..5x4x2..9x16_3x3x3_s2_p1_f32": "channelwise stock",
    "chain_1x1..9x2..11x8_f32_pw32_bias_relu_dw3x3_s2_p1_pw16_bias": "fused",
    "group_norm_1..3x1..5000x42_g2_f32_scale_bias_add": "statistics stock",
    "group_norm_2x70x19_g19_f32": "statistics",
    "channel_sum_2x1..3000x150_f32": "statistics",
    "channel_max_1..2x9x5_f32": "statistics stock",
    "resize_1..2x1..5x3x19_1..9x7_t2x4_f32": "resampling stock",
    "resize_1x2x3x1..4x16_4x3x2..9_t1x0x2_f32": "resampling",
}


@pytest.mark.slow
def test_kernels_are_right_at_every_size_and_stay_in_their_buffers(tmp_path, runner, monkeypatch):
    check_bounds(monkeypatch)
    target = replace(CPU, cache_bytes=(2 << 10, 16 << 10, 128 << 10), threads=2)
    configs = {}
    for name, recipes in KERNELS.items():
        operation = Operation.parse(name)
        best = {each.config.recipe: each.config for each in candidates(operation, target)[::-1]}
        best["stock"] = stock_config("default")
        configs[operation] = [best[recipe] for recipe in recipes.split()]
    assert failures(Compiler(tmp_path, target, CompileOptions(jobs=1)), runner, configs) == {}


@pytest.mark.slow
def test_taps_in_the_padding_are_left_out_of_small_images(tmp_path, runner, monkeypatch):
    check_bounds(monkeypatch)
    target = replace(CPU, cache_bytes=(2 << 10, 16 << 10, 128 << 10), threads=2)
    names = (
        "conv2d_nhwc_1..2x7x7x16_40x3x3_p1_f32_const_bias_add_relu",
        "conv2d_nhwc_2x5x12x8_16x5x5_p2_f32",
        "conv2d_nchw_1x24x8x8_19x3x3_s2_p1_bf16_f32_const",
        "conv2d_nhwc_2x9x11x8_32x3x3_p6_d6_f32_const",
        "conv2d_nhwc_3x1x1x8_16x4x4_p3_f32_const",
        "conv1d_nwc_1x30x8_16x5_p24_d12_f32_const",
        "conv2d_nhwc_1x2x3x8_16x2x4_p3x0x2x2_f32_const",
    )
    configs = {}
    for operation in map(Operation.parse, names):
        trimming = (each.config for each in candidates(operation, target)[::-1])
        configs[operation] = list({each["mr"]: each for each in trimming if each["trim"]}.values())
        assert configs[operation], operation.name
    assert failures(Compiler(tmp_path, target, CompileOptions(jobs=1)), runner, configs) == {}


@pytest.mark.parametrize("name", KERNELS)
def test_a_name_reads_back_as_the_same_operation(name):
    operation = Operation.parse(name)
    assert Operation.parse(operation.name) == operation


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("conv2d_nhwc_1x2..9x9x4_8x3x3_f32", "does not fit"),
        ("conv2d_nhwc_1x1..9x9x4_8x3x3_p1_reflect_f32", "larger than its padding"),
        ("conv2d_nhwc_1x9x9x4..8_8x3x3_f32", "cannot be a range"),
        ("group_norm_1x9x10_g4_f32", "do not make 4 groups"),
        ("resize_1x4x4x8_8x5_t2x0_f32", "keeps its size"),
    ],
)
def test_an_impossible_operation_is_refused_by_its_cause(name, message):
    with pytest.raises(ProfilerError, match=message):
        Operation.parse(name)


def test_the_references_of_volumes_are_those_of_pytorch():
    functions = torch.nn.functional
    expected = {
        "conv3d_ndhwc_2x4x5x6x4_6x2x3x3_s2x1x2_p1_g2_reflect_f32": lambda x, w: functions.conv3d(
            functions.pad(x, [1] * 6, "reflect"),
            w.permute(4, 3, 0, 1, 2),
            None,
            (2, 1, 2),
            groups=2,
        ),
        "conv3d_transpose_ndhwc_1x2x3x4x5_6x3x2x4_s2_p1x0x1_f32": lambda x, w: (
            functions.conv_transpose3d(
                x, w.flip(0, 1, 2).permute(3, 4, 0, 1, 2), None, 2, (1, 0, 1)
            )
        ),
        "avg_pool3d_ndhwc_1x4x5x6x3_3x2x3_s2_p1_f32": lambda x: functions.avg_pool3d(
            x, (3, 2, 3), 2, 1
        ),
        "group_norm_2x9x6_g3_f32": lambda x: functions.group_norm(x, 3),
    }
    for name, function in expected.items():
        operation = Operation.parse(name)
        arrays = operation.sample_arguments()
        image, *filters = map(torch.from_numpy, arrays)
        wanted = function(image.movedim(-1, 1), *filters).movedim(1, -1)
        np.testing.assert_allclose(operation.reference(arrays)[0], wanted, atol=1e-5)
