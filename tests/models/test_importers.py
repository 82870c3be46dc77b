"""Ops that IREE's importers get wrong have their source's values, with no build to compare to."""

import ml_dtypes
import numpy as np
import pytest
import torch
from model_support import assert_close, built, kinds_in, node, onnx_model, reals, source_outputs

BYTES = np.arange(256, dtype=np.uint8).reshape(16, 16)


def assert_imported_rightly(folder, nodes, arrays, weights=(), opset=17):
    """Every node's results are the model's."""
    outputs = [name for each in nodes for name in each.output if not name.startswith("_")]
    path = onnx_model(folder / "model.onnx", nodes, arrays, weights, outputs, opset)
    assert_close(built(path, folder).load()(**arrays), source_outputs(path, **arrays))


def test_onnx_s_unsigned_integers_have_no_sign(tmp_path):
    nodes = [node(op, "x other", op) for op in ("Div", "Mod", "Min", "Max", "Less", "Greater")]
    nodes += [node(op, "x", op) for op in ("Abs", "Sign", "ReduceMax", "ArgMax")]
    nodes += [node("Clip", "x - top", "clipped"), node("Cast", "real", "bytes", to=2)]
    arrays = {"x": BYTES, "other": BYTES.T | 1, "real": BYTES.astype(np.float32)}
    assert_imported_rightly(tmp_path, nodes, arrays, {"top": np.uint8(200)})


@pytest.mark.slow
def test_torch_s_bytes_have_no_sign(tmp_path):
    class Pixels(torch.nn.Module):
        def forward(self, x, other):
            reals = x / 255, x * 0.5, x - 127.5, x.float()
            whole = x.sum(), x == 250, x < 200, x // other, x % 7, x + other, x.clamp(9, 200)
            return *reals, *whole, *x.max(0), x.argmax(1), x.cumsum(0), (x * 0.9).byte()

    given = torch.tensor(BYTES), torch.tensor(BYTES.T | 1)
    assert_close(built(Pixels(), tmp_path, *given).load()(*given), Pixels()(*given))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int16, np.uint16])
def test_activations_saturate_where_their_type_does(tmp_path, dtype):
    nodes = [
        node("QuantizeLinear", "x scale zero", "_steps"),
        node("DequantizeLinear", "_steps scale zero"),
    ]
    scale = 1e-5 if np.dtype(dtype).itemsize == 2 else 0.05
    weights = {"scale": np.float32(scale), "zero": np.array(3, dtype)}
    assert_imported_rightly(tmp_path, nodes, {"x": reals(8, 32)}, weights, 21)


def test_pools_that_round_up_or_give_indices(tmp_path):
    random, nodes = np.random.default_rng(1), []
    for count in range(12):
        kernel = random.integers(2, 6, 2)
        window = {
            "kernel_shape": kernel.tolist(),
            "strides": random.integers(1, 6, 2).tolist(),
            "pads": random.integers(0, np.tile(kernel, 2)).tolist(),
            "ceil_mode": int(count % 4 > 0),
        }
        op = "AveragePool" if count % 3 else "MaxPool"
        window |= {"count_include_pad": count % 3 - 1} if count % 3 else {}
        nodes.append(node(op, "x", f"y{count}", **window))
    nodes.append(node("MaxPool", "x", "largest places", kernel_shape=[2, 2], strides=[2, 2]))
    assert_imported_rightly(tmp_path, nodes, {"x": reals(2, 3, 7, 10)})


def test_transposed_convolutions_that_work_out_their_own_padding(tmp_path):
    ways = [{"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}, {"output_shape": [10, 11]}]
    nodes = [
        node("ConvTranspose", "x filters", f"y{count}", strides=[2, 2], **way)
        for count, way in enumerate(ways)
    ]
    assert_imported_rightly(
        tmp_path, nodes, {"x": reals(1, 4, 5, 6)}, {"filters": reals(4, 3, 3, 3)}
    )


def test_functions_take_small_weights_and_an_old_softmax_its_rows(tmp_path):
    softmax = {"domain": "com.microsoft", "axis": 1, "opset": 11}
    nodes = [
        node("RMSNormalization", "x last", "a"),
        node("GroupNormalization", "x channels channels", "b", num_groups=2),
        node("QLinearSoftmax", "bytes scale zero fine zero", "c", **softmax),
    ]
    weights = {"last": reals(6), "channels": reals(4), "zero": np.uint8(0)}
    weights |= {"scale": np.float32(0.1), "fine": np.float32(1 / 256)}
    arrays = {"x": reals(2, 4, 6), "bytes": BYTES[:2, :12].reshape(2, 3, 4)}
    assert_imported_rightly(tmp_path, nodes, arrays, weights, 23)


def test_rotary_embedding_in_each_form_at_any_length(tmp_path):
    nodes = [
        node("RotaryEmbedding", "heads cosines sines places", "a"),
        node("RotaryEmbedding", "flat cosines sines places", "b", num_heads=3),
        node("RotaryEmbedding", "heads cosines sines places", "c", interleaved=1),
        node(
            "RotaryEmbedding",
            "flat cosines sines places",
            "d",
            num_heads=2,
            rotary_embedding_dim=16,
        ),
    ]
    shapes = {"heads": (np.float32, [2, 3, "n", 16]), "flat": (np.float32, [2, "n", 48])}
    shapes["places"], tables = (
        (np.int64, [2, "n"]),
        {"cosines": reals(40, 8), "sines": reals(40, 8)},
    )
    path = onnx_model(tmp_path / "model.onnx", nodes, shapes, tables, "abcd", 23)
    result = built(path, tmp_path, dims={"n": (1, 20)})
    assert kinds_in(result) == {"rotary"}
    for n in (1, 7):
        arrays = {"heads": reals(2, 3, n, 16), "flat": reals(2, n, 48)}
        arrays["places"] = np.arange(2 * n).reshape(2, n)
        assert_close(result.load()(**arrays), source_outputs(path, **arrays))


def test_reflected_and_wrapped_margins_and_depthwise_upsampling(tmp_path):
    nodes = [node("Pad", "x margins", mode, mode=mode) for mode in ("reflect", "wrap")]
    window = {"strides": [2, 3], "pads": [1, 0, 1, 2], "output_padding": [0, 1], "group": 4}
    nodes += [
        node("Conv", "reflect filters", "a"),
        node("ConvTranspose", "x each bias", "b", **window),
        node("ConvTranspose", "x each", "c", strides=[5, 1], dilations=[1, 2], group=4),
    ]
    weights = {"margins": [0, 0, 2, 0, 0, 0, 3, 2], "filters": reals(8, 4, 3, 3)}
    weights |= {"each": reals(4, 2, 4, 3), "bias": reals(8)}
    assert_imported_rightly(tmp_path, nodes, {"x": reals(1, 4, 5, 6)}, weights, 19)


MERGED = [(1, -1), (-1, 4), (1, -1, 2), (2, 2, -1)]


def test_onnx_s_reshape_merges_dynamic_axes(tmp_path):
    shapes = {f"shape{place}": np.array(each) for place, each in enumerate(MERGED)}
    nodes = [node("Reshape", f"x {name}", f"in_{name}") for name in shapes]
    outputs, inputs = [f"in_{name}" for name in shapes], {"x": (np.float32, ["n", 4, "w"])}
    path, x = onnx_model(tmp_path / "model.onnx", nodes, inputs, shapes, outputs), reals(3, 4, 5)
    model = built(path, tmp_path, dims={"n": "1..3", "w": "2..9"}).load()
    assert_close(model(x), [x.reshape(each) for each in MERGED])


@pytest.mark.slow
def test_torch_s_view_merges_dynamic_axes(tmp_path):
    class Views(torch.nn.Module):
        def forward(self, x):
            return [x.view(each) for each in MERGED[:3]]

    free, x = torch.export.Dim.DYNAMIC, reals(3, 4, 5)
    shapes = ({0: free, 2: free},)
    program = torch.export.export(Views(), (torch.zeros(7, 4, 6),), dynamic_shapes=shapes)
    model = built(program, tmp_path, dims={"x.0": "2..7", "x.2": "2..9"}).load()
    assert_close(model(x), [x.reshape(each) for each in MERGED[:3]])


@pytest.mark.slow
def test_torch_s_depthwise_upsampling(tmp_path):
    model = torch.nn.Sequential(
        torch.nn.ConvTranspose2d(4, 4, 4, 2, 1, groups=4),
        torch.nn.ConvTranspose2d(4, 8, (2, 3), (3, 2), (2, 0), (0, 1), 4, dilation=(1, 2)),
    ).requires_grad_(False)
    x = torch.randn(2, 4, 5, 6)
    assert_close(built(model, tmp_path, x).load()(x), [model(x)])


def test_sampling_past_the_edges_and_writing_into_a_cache(tmp_path):
    nodes = [
        node("GridSample", "x grid", "a"),
        node("GridSample", "x grid", "b", mode="nearest", align_corners=1),
        node("GridSample", "x grid", "c", padding_mode="border"),
        node("TensorScatter", "x update starts", "d"),
    ]
    arrays = {"x": reals(2, 3, 5, 6), "grid": 2 * reals(2, 4, 7, 2), "update": reals(2, 3, 2, 6)}
    assert_imported_rightly(tmp_path, nodes, arrays | {"starts": np.array([0, 3])}, opset=24)


def test_slices_of_a_dynamic_axis_are_broadcast_and_gathered_from(tmp_path):
    nodes = [
        node("Slice", "x zero one zero", "first"),
        node("Sub", "x first", "centred"),
        node("Slice", "x minus_one far zero", "last"),
        node("MatMul", "last x", "product"),
        node("Slice", "x zero far one two", "sparse"),
        node("Gather", "sparse picks", "from_sparse", axis=1),
        node("Slice", "x one two two", "column"),
        node("Gather", "column picks", "from_column", axis=1),
    ]
    weights = {"zero": [0], "one": [1], "two": [2], "minus_one": [-1], "far": [99], "picks": [2, 0]}
    inputs = {"x": (np.float32, ["batch", 6, 6])}
    outputs = ["centred", "product", "from_sparse", "from_column"]
    path = onnx_model(tmp_path / "model.onnx", nodes, inputs, weights, outputs)
    model = built(path, tmp_path, dims={"batch": "1..5"}).load()
    for x in (reals(1, 6, 6), reals(4, 6, 6)):
        assert_close(list(model(x)), source_outputs(path, x=x))
