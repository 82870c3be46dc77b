"""Image nets of any size and rank, in which all the work is in named operations."""

import numpy as np
import pytest
import torch
from model_support import (
    assert_close,
    builds_of,
    built,
    kinds_in,
    names_in,
    node,
    onnx_model,
    reals,
    source_outputs,
)
from torch import nn
from torch.nn import functional

from profiler import ProfilerError


def decoder(folder):
    """It has reflected padding, both norms, a resize, a concatenation and a pixel shuffle."""
    nodes = [
        node("Conv", "x w0", "a", strides=[2, 2], pads=[1] * 4),
        node("Pad", "a margins", "b", mode="reflect"),
        node("Conv", "b w1", "c"),
        node("InstanceNormalization", "c scale bias", "d"),
        node("PRelu", "d slopes", "e"),
        node("ConvTranspose", "e w2", "f", strides=[2, 2], pads=[1] * 4),
        node("Resize", "e - scales", "g", mode="linear"),
        node("Concat", "f g", "h", axis=1),
        node("Conv", "h w3", "i"),
        node("DepthToSpace", "i", "j", blocksize=2, mode="CRD"),
        node("Conv", "j w4", "y", strides=[3, 3]),
        node("GlobalAveragePool", "y", "z"),
    ]
    filters = [(16, 3, 3, 3), (16, 16, 3, 3), (16, 16, 4, 4), (32, 32, 1, 1), (5, 8, 2, 2)]
    weights = {f"w{place}": reals(*shape) / 4 for place, shape in enumerate(filters)}
    weights |= {"scale": reals(16), "bias": reals(16), "slopes": reals(16, 1, 1)}
    weights |= {"margins": np.array([0, 0, 1, 1] * 2), "scales": np.float32([1, 1, 2, 2])}
    inputs = {"x": (np.float32, [1, 3, "h", "w"])}
    return onnx_model(folder / "model.onnx", nodes, inputs, weights, ["y", "z"])


SIZES = {"h": "5..40", "w": "5..64"}


def test_every_layer_of_a_decoder_of_any_size_is_an_operation(tmp_path, compiler):
    names = names_in(builds_of(decoder(tmp_path), tmp_path, compiler, SIZES))
    assert [name.partition("_f32")[0] for name in names] == [
        "conv2d_nhwc_1x5..40x5..64x3_16x3x3_s2_p1_d1",
        "conv2d_nhwc_1x3..20x3..32x16_16x3x3_s1_p1_d1_reflect",
        "group_norm_1x9..640x16_g16",
        "conv2d_transpose_nhwc_1x3..20x3..32x16_16x4x4_s2_p1_d1",
        "resize_1x3..20x3..32x16_6..40x6..64_t2",
        "conv2d_nhwc_1x6..40x6..64x32_32x1x1_s1_p0_d1",
        "conv2d_nhwc_1x12..80x12..128x8_5x2x2_s3_p0_d1",
        "channel_sum_1x16..1161x5",
    ]


@pytest.mark.slow
def test_one_build_of_a_decoder_serves_every_size_and_copies_nothing_between_layers(tmp_path):
    path = decoder(tmp_path)
    model = built(path, tmp_path, dims=SIZES).load()
    for size in [(5, 5), (6, 63), (37, 11), (40, 64)]:
        x = reals(1, 3, *size)
        assert_close(list(model.run({"x": x}).values()), source_outputs(path, x=x), 1e-4)
    text = (tmp_path / "out/tuned_model.mlir").read_text().partition("stream.executable")[0]
    assert "tensor.concat" not in text
    assert "tensor.pad" not in text


@pytest.mark.slow
@pytest.mark.parametrize("is_onnx", [True, False])
def test_transposed_convolutions_in_groups_multiply_no_zeros(tmp_path, is_onnx):
    module = nn.Sequential(
        nn.ConvTranspose2d(6, 24, 4, 2, 1, groups=3),
        nn.ConvTranspose2d(24, 24, (3, 8), (2, 4), (1, 2), (1, 0), groups=24),
    ).eval()
    sample, shapes = torch.zeros(1, 6, 4, 5), ({3: torch.export.Dim("w", min=2, max=9)},)
    source = torch.export.export(module, (sample,), dynamic_shapes=shapes)
    if is_onnx:
        first, second = ({k: v.numpy() for k, v in each.state_dict().items()} for each in module)
        weights = dict(zip("abcd", [*first.values(), *second.values()], strict=True))
        window = {"strides": [2, 4], "pads": [1, 2, 1, 2], "output_padding": [1, 0]}
        nodes = [
            node("ConvTranspose", "x a b", "grown", strides=[2, 2], pads=[1] * 4, group=3),
            node("ConvTranspose", "grown c d", group=24, **window),
        ]
        inputs = {"x": (np.float32, [1, 6, 4, "w"])}
        source = onnx_model(tmp_path / "model.onnx", nodes, inputs, weights)
    result = built(source, tmp_path, dims={"w" if is_onnx else "input.3": "2..9"})
    assert kinds_in(result) == {"conv2d_transpose"}
    assert len(result.ops) == 2
    for width in (2, 5, 9):
        x = reals(1, 6, 4, width)
        assert_close([result.load()(x)], [module(torch.tensor(x)).detach().numpy()], 1e-4)


@pytest.mark.slow
def test_a_grid_samples_each_image_of_a_batch_in_one_operation(tmp_path):
    nodes = [
        node("GridSample", "x grid", "a"),
        node("GridSample", "x grid", "b", mode="cubic", padding_mode="reflection"),
        node("GridSample", "x grid", "c", mode="nearest"),
        node("GridSample", "volumes cloud", "d", padding_mode="border", align_corners=1),
    ]
    inputs = {"x": (np.float32, ["n", 19, 5, "w"]), "grid": (np.float32, ["n", "h", 4, 2])}
    fixed = {"volumes": reals(2, 3, 4, 3, 5), "cloud": reals(2, 2, 3, 4, 3)}
    path = onnx_model(tmp_path / "model.onnx", nodes, inputs | fixed, (), "abcd", opset=20)
    result = built(path, tmp_path, dims={"n": "1..3", "w": "2..9", "h": "1..7"})
    assert kinds_in(result) == {"resize"}
    assert len(result.ops) == len(nodes)
    for n, w, h in [(1, 2, 1), (3, 9, 6)]:
        feed = {"x": reals(n, 19, 5, w), "grid": reals(n, h, 4, 2), **fixed}
        assert_close(list(result.load().run(feed).values()), source_outputs(path, **feed), 1e-4)


class Volumes(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv3d(2, 8, 3, padding=1, padding_mode="replicate")
        self.norm, self.slopes = nn.GroupNorm(2, 8), nn.PReLU(8)
        self.depthwise = nn.Conv3d(8, 8, 3, padding=1, groups=8)
        self.last = nn.Conv3d(16, 3, (1, 3, 3))

    def forward(self, x):
        x = self.slopes(self.norm(self.first(x)))
        low = functional.instance_norm(self.depthwise(functional.max_pool3d(x, 2)))
        grown = functional.interpolate(low, x.shape[2:], mode="trilinear", align_corners=True)
        return self.last(torch.cat([grown, x], 1))


@pytest.mark.slow
def test_a_pytorch_net_of_volumes_is_built_for_any_size(tmp_path):
    module, free = Volumes().eval(), torch.export.Dim.DYNAMIC
    shapes = ({2: free, 4: free},)
    program = torch.export.export(module, (torch.zeros(1, 2, 8, 6, 10),), dynamic_shapes=shapes)
    result = built(program, tmp_path, dims={"x.2": "4..12", "x.4": "4..20"})
    assert kinds_in(result) == {"conv3d", "depthwise_conv3d", "group_norm", "max_pool3d", "resize"}
    model = result.load()
    for planes, width in [(4, 4), (5, 19), (12, 9)]:
        x = reals(1, 2, planes, 6, width)
        assert_close(model(x), [module(torch.from_numpy(x)).detach()], 1e-4)


@pytest.mark.slow
def test_a_u_net_of_f16_is_computed_in_f32_at_the_sizes_where_its_branches_fit(tmp_path):
    nodes = [
        node("Conv", "x w0 bias", "a", pads=[1] * 4),
        node("Relu", "a", "b"),
        node("MaxPool", "b", "c", kernel_shape=[4, 2], strides=[4, 2]),
        node("Resize", "c - scales", "d"),
        node("Add", "d b", "e"),
        node("Conv", "e w1", "y"),
    ]
    weights = {"w0": reals(32, 16, 3, 3) / 8, "bias": reals(32), "w1": reals(40, 32, 1, 1)}
    weights = {name: array.astype(np.float16) for name, array in weights.items()}
    weights["scales"] = np.float32([1, 1, 4, 2])
    path = onnx_model(tmp_path / "m.onnx", nodes, {"x": (np.float16, [1, 16, "h", "w"])}, weights)
    result = built(path, tmp_path, dims={"h": "3..50", "w": "9..31"}, budget=None)
    assert {op.name for op in result.ops if op.applied} == {
        "conv2d_nhwc_1x4..52x10..32x16_32x3x3_s1_p1_d1_f32_f16_f32_const_bias_relu",
        "max_pool2d_nhwc_1x4..52x10..32x32_4x2_s4x2_p0_d1_f32",
        "resize_1x1..13x5..16x32_4..52x10..32_t1_f32",
        "conv2d_nhwc_1x4..52x10..32x32_40x1x1_s1_p0_d1_f32_f16_f32_const",
    }
    model, x = result.load(), reals(1, 16, 20, 14).astype(np.float16)
    assert_close(model(x), source_outputs(path, x=x), 2e-3)
    with pytest.raises(ProfilerError, match="h must be a multiple of 4"):
        model(x[:, :, :18])


@pytest.mark.slow
def test_the_last_row_of_a_resized_mask_is_broadcast(tmp_path):
    """DETR normalises its positions so."""
    nodes = [
        node("Shape", "x", "a", start=2, end=3),
        node("Squeeze", "a", "b"),
        node("Div", "b four", "c"),
        node("Reshape", "c last", "d"),
        node("Concat", "ones d", "e", axis=0),
        node("Resize", "x - - e", "f", keep_aspect_ratio_policy="stretch"),
        node("Slice", "f last end axis", "g"),
        node("Sub", "f g", "y"),
    ]
    numbers = {"four": 4, "last": [-1], "ones": [1, 1], "end": [2**62], "axis": [2]}
    inputs = {"x": (np.float32, [1, 1, "n"])}
    path, x = onnx_model(tmp_path / "m.onnx", nodes, inputs, numbers, opset=18), reals(1, 1, 32)
    assert_close(built(path, tmp_path, dims={"n": "8..40"}).load()(x), source_outputs(path, x=x))
