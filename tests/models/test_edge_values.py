"""Ops have their source's values where IREE's own lowerings go wrong. Sizes differ along every
axis, since equal ones hide a confusion of two."""

from itertools import product

import numpy as np
import pytest
import torch
from model_support import built, kinds_in, node, onnx_model, reals, source_outputs
from onnx import helper

from profiler import ProfilerError
from profiler.generators.configs import ranked_candidates

SPECIAL = np.float32([0, 1, -1, 2, -2, 3, 0.5, -7.25, 130, -131, np.inf, np.nan])
BASES, EXPONENTS = (each.ravel() for each in np.meshgrid(SPECIAL, SPECIAL))
ANGLES = np.float32([-1e-4, 3, 1e4, -131072, 1e9, 3e38])


def compare(folder, nodes, arrays, weights=(), dynamic=(), opset=21, rtol=2e-5, atol=2e-6):
    """Compares each result element by element. `dynamic` names the axes of some inputs."""
    inputs, dims = dict(arrays), {}
    for name, axes in dict(dynamic).items():
        shape = [axes.get(axis, size) for axis, size in enumerate(arrays[name].shape)]
        inputs[name] = arrays[name].dtype, shape
        dims |= dict.fromkeys(axes.values(), (1, 40))
    names = [name for each in nodes for name in each.output if not name.startswith("_")]
    path = onnx_model(folder / "model.onnx", nodes, inputs, weights, names, opset)
    result = built(path, folder, dims=dims)
    outputs = result.load().run(arrays)
    for name, wanted in zip(names, source_outputs(path, **arrays), strict=True):
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(outputs[name], wanted, rtol, atol, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(outputs[name], wanted, name, strict=True)
    return result


def subgraph(nodes, inputs, outputs):
    def values(names):
        return [helper.make_value_info(name, helper.TypeProto()) for name in names.split()]

    return helper.make_graph(nodes, "body", values(inputs), values(outputs))


def test_functions_outside_the_domain_of_their_approximations(tmp_path):
    nodes = [node(op, "x y", op) for op in ("Pow", "Max", "Min")]
    nodes += [node(op, "angles", op) for op in ("Sin", "Cos", "Asinh", "Softplus")]
    nodes += [node("Clip", "x low high", "Clip"), node("Sign", "x", "Sign")]
    nodes += [node("Pow", "x five", "fifth"), node("Mod", "angles high", "Mod", fmod=1)]
    weights = {"low": np.float32(0), "high": np.float32(6), "five": np.float32(5)}
    compare(tmp_path, nodes, {"x": BASES, "y": EXPONENTS, "angles": ANGLES}, weights)


@pytest.mark.slow
def test_integers_are_exact_and_unsigned_in_subgraphs_too(tmp_path):
    branches = {
        f"{name}_branch": subgraph([node(op, "bytes three", op)], "", op)
        for name, op in (("then", "Div"), ("else", "Add"))
    }
    nodes = [node("If", "yes", "chosen", **branches), node("Pow", "bases powers", "Pow")]
    nodes += [node(op, f"{x} {x}_by", op + x) for op, x in product(("Div", "Max"), ("u32", "u64"))]
    nodes += [node("Cast", "u32", "float", to=1), node("Cast", "u32", "signed", to=6)]
    nodes += [node("DequantizeLinear", "u16 eighth middle", "half")]
    arrays = {"yes": np.array(True), "bytes": np.uint8([200]), "u16": np.uint16([32769, 65535])}
    arrays |= {"u32": np.uint32([3_000_000_001, 7]), "u64": np.uint64([2**64 - 3, 2**63 + 5])}
    arrays |= {"bases": np.int64([-3, 5, 0]), "powers": np.int64([3, 21, 0])}
    weights = {"three": np.uint8(3), "u32_by": np.uint32(2), "u64_by": np.uint64([7, 2**63])}
    weights |= {"eighth": np.float16(0.125), "middle": np.uint16(32768)}
    compare(tmp_path, nodes, arrays, weights)


@pytest.mark.slow
def test_halves_are_computed_in_f32_and_long_sums_in_blocks(tmp_path):
    nodes = [node("ReduceSum", "ones", "count"), node("ReduceMean", "large", "mean")]
    nodes += [node("Mul", "large large", "_square"), node("Sqrt", "_square", "root")]
    nodes += [node("ReduceSum", "long", "total")]
    arrays = {"ones": np.ones(5000, np.float16), "large": np.full(300, 400, np.float16)}
    compare(tmp_path, nodes, arrays | {"long": 0.7 + reals(4, 100, 200) / 1e4}, rtol=5e-5)


@pytest.mark.slow
def test_views_and_pads_around_a_convolution(tmp_path):
    nodes = [
        node("Slice", "rgba zero three one", "_rgb"),
        node("Conv", "_rgb points", "_wide"),
        node("DepthToSpace", "_wide", "_shuffled", blocksize=2, mode="CRD"),
        node("Add", "_shuffled residual", "a"),
        node("Softmax", "thin", "_shares", axis=0),
        node("Pad", "_shares margins fill", "_padded"),
        node("Conv", "_padded taps", "b", dilations=[2, 2], pads=[0, 1, 0, 1], strides=[2, 1]),
    ]
    arrays = {"rgba": reals(1, 4, 5, 7), "residual": reals(1, 3, 10, 14), "thin": reals(8, 1, 1, 3)}
    weights = {"zero": [0], "three": [3], "one": [1], "points": reals(12, 3, 1, 1)}
    weights |= {"margins": [0, 0, 0, 2, 0, 0, 1, 2], "fill": np.float32(1.5)}
    assert kinds_in(compare(tmp_path, nodes, arrays, weights | {"taps": reals(64, 1, 1, 3)}))


@pytest.mark.slow
def test_a_pad_before_upsampling_and_an_image_that_is_partly_read(tmp_path):
    nodes = [
        node("Pad", "x margins", "_padded"),
        node("ConvTranspose", "_padded up", "upsampled", strides=[3]),
        node("Neg", "short", "_negated"),
        node("Conv", "_negated grouped", "first", group=2, strides=[2]),
        node("Slice", "_negated zero one", "whole_row"),
    ]
    weights = {"margins": np.int64([0, 0, 2, 0, 0, 1]), "up": reals(4, 3, 5)}
    weights |= {"grouped": reals(6, 1, 1), "zero": np.int64([0]), "one": np.int64([1])}
    compare(tmp_path, nodes, {"x": reals(2, 4, 7), "short": reals(9, 2, 2)}, weights)


@pytest.mark.slow
def test_torch_s_pads_before_strided_inserts(tmp_path):
    class Upsampling(torch.nn.Module):
        def forward(self, x, filters):
            padded = torch.nn.functional.pad(x, (2, 1))
            spread = torch.slice_scatter(torch.zeros(2, 4, 21), padded, 2, 1, 21, 2)
            return torch.nn.functional.conv_transpose1d(padded, filters, stride=3), spread

    given = torch.tensor(reals(2, 4, 7)), torch.tensor(reals(4, 3, 5))
    outputs = built(Upsampling(), tmp_path, *given).load()(*given)
    for output, wanted in zip(outputs, Upsampling()(*given), strict=True):
        np.testing.assert_allclose(output, wanted, atol=1e-5)


@pytest.mark.slow
def test_groups_at_any_size(tmp_path):
    nodes = [
        node("Conv", "wide filters", "grouped", group=2, pads=[1] * 4),
        node("ConvTranspose", "wide spreading", "spread", group=4, strides=[1, 2]),
        node("ConvTranspose", "many doubling", "doubled", group=4, strides=[2, 1]),
        node("Conv", "tall pairs bias", "_summed", group=3, pads=[1] * 4),
        node("Tanh", "_summed", "bent"),
    ]
    weights = {"filters": reals(6, 2, 3, 3), "spreading": reals(4, 1, 2, 3)}
    weights |= {"doubling": reals(4, 2, 3, 2), "pairs": reals(3, 2, 3, 3), "bias": reals(3)}
    arrays = {"wide": reals(2, 4, 5, 7), "many": reals(3, 4, 5, 6), "tall": reals(1, 6, 9, 24)}
    dynamic = {"wide": {3: "width"}, "many": {0: "count"}, "tall": {2: "height"}}
    compare(tmp_path, nodes, arrays, weights, dynamic)


@pytest.mark.slow
def test_determinants_and_gathers_from_a_strided_slice_at_any_batch(tmp_path):
    nodes = [node("Det", "x"), node("Slice", "x zero end two two", "_even")]
    nodes += [node("Gather", "_even order", "gathered", axis=2)]
    numbers = {"zero": [0], "end": [3], "two": [2], "order": [1, 0, 1]}
    weights = {name: np.int64(each) for name, each in numbers.items()}
    compare(tmp_path, nodes, {"x": reals(5, 3, 3)}, weights, {"x": {0: "count"}})


@pytest.mark.slow
def test_a_dynamic_size_of_one_is_not_read_past_its_end(tmp_path):
    shapes = {"x": (np.float32, ["n", 3]), "z": (np.float32, ["m", 3]), "w": (np.float32, ["k", 3])}
    nodes = [node("Add", "x z", name="sum"), node("Mul", "w table", "scaled", name="product")]
    table = reals(4, 3)
    path = onnx_model(tmp_path / "m.onnx", nodes, shapes, {"table": table}, ["y", "scaled"])
    model = built(path, tmp_path, dims=dict.fromkeys("nmk", (1, 8))).load()
    x = reals(4, 3)
    with pytest.raises(ProfilerError, match="'sum' was given sizes that differ"):
        model(x, x[:1], x)
    # Only this one shows at an end of the ranges, so only it is broadcast.
    np.testing.assert_array_equal(model(x, x, x[:1])[1], x[:1] * table)
    with pytest.raises(ProfilerError, match="'product' was given sizes that cannot be broadcast"):
        model(x, x, x[:2])
    np.testing.assert_array_equal(model(x, x, x)[0], x + x)


def test_what_is_not_known_to_be_right_is_refused_by_its_cause(tmp_path):
    from profiler.models.importers.onnx.program import import_model
    from profiler.models.signature import Sizes

    x = {"x": reals(2, 3)}
    for nodes, inputs, cause in [
        ([node("Identity", "x")], {"x": np.array(["a"], object)}, "input 'x'.* type string"),
        ([node("Unique", "x", name="once")], x, "'once', a Unique.* not supported"),
        ([node("Multinomial", "x", seed=3.0)], x, "not supported with seed=3"),
        ([node("Cast", "x", "_a", to=17), node("Cast", "_a", to=1)], x, "type float8e4m3fn"),
        ([node("ReduceSum", "x axes")], x | {"axes": np.array([1])}, "with constant axes"),
    ]:
        path = onnx_model(tmp_path / "model.onnx", nodes, inputs, opset=21)
        with pytest.raises(ProfilerError, match=cause):
            import_model(path, tmp_path, Sizes({}), None, (), ())


@pytest.mark.slow
def test_f64_has_its_own_precision(tmp_path):
    nodes = [node(op, "x", op) for op in ("Exp", "Log", "Tanh", "Sin", "Sigmoid")]
    x = np.array([1e-9, -0.3, 1.7, 40, -700, 1e15, 0])
    compare(tmp_path, nodes, {"x": x}, rtol=1e-12, atol=1e-15)


@pytest.mark.slow
def test_torch_and_mlir_get_the_same_mends(tmp_path):
    class Edges(torch.nn.Module):
        def forward(self, x, y, angles, halves):
            extremes = x.clamp(0, 6), torch.maximum(x, y), x.clamp(min=y), x**y
            return *extremes, angles.cos(), halves.sum(), (halves * 20).mean(), halves.cumsum(0)

    given = [*map(torch.tensor, (BASES, EXPONENTS, ANGLES)), torch.ones(4000).half()]
    outputs = built(Edges(), tmp_path, *given).load()(*given)
    for own, wanted in zip(outputs, Edges()(*given), strict=True):
        np.testing.assert_allclose(own, wanted, 2e-5, 2e-6)
    (path := tmp_path / "model.mlir").write_text("""
      func.func @main(%x: tensor<144xf32>, %y: tensor<144xf32>, %h: tensor<4000xf16>)
          -> (tensor<144xf32>, tensor<f16>) {
        %power = math.powf %x, %y : tensor<144xf32>
        %zero = arith.constant dense<0.0> : tensor<f16>
        %sum = linalg.reduce { arith.addf } ins(%h : tensor<4000xf16>) outs(%zero : tensor<f16>)
            dimensions = [0]
        return %power, %sum : tensor<144xf32>, tensor<f16>
      }""")
    power, total = built(path, tmp_path).load()(BASES, EXPONENTS, given[3])
    np.testing.assert_allclose(power, given[0] ** given[1], 2e-5, 2e-6)
    assert total == 4000


@pytest.mark.slow
def test_recurrent_layers_stop_at_each_sequence_s_length(tmp_path):
    both = {"hidden_size": 6, "direction": "bidirectional"}
    nodes = [
        node("LSTM", "x w4 r4 b4 lengths - - peepholes", "a last memory", clip=0.9, **both),
        node("GRU", "x w3 r3 - lengths", "b", linear_before_reset=1, **both),
    ]
    weights = {"b4": reals(2, 48), "peepholes": reals(2, 18)}
    for gates in (3, 4):
        weights |= {f"w{gates}": reals(2, gates * 6, 4), f"r{gates}": reals(2, gates * 6, 6)}
    arrays = {"x": reals(7, 3, 4), "lengths": np.int32([7, 2, 4])}
    compare(tmp_path, nodes, arrays, weights, {"x": {0: "n"}})


@pytest.mark.slow
def test_loops_stack_their_results_and_stop_by_themselves(tmp_path):
    steps = [
        node("Gather", "table trip", "row"),
        node("Add", "state row", "next"),
        node("Tanh", "next", "shown"),
        node("Less", "trip two", "again"),
    ]
    body = subgraph(steps, "trip go state", "again next shown")
    body.input[0].CopyFrom(helper.make_tensor_value_info("trip", 7, []))
    body.input[1].CopyFrom(helper.make_tensor_value_info("go", 9, []))
    nodes = [
        node("Loop", "nine yes x", "last all", body=body),
        node("NonMaxSuppression", "boxes scores nine overlap least", "kept"),
    ]
    corners = 9 * abs(reals(2, 30, 2))
    arrays = {"x": reals(2, 3), "scores": reals(2, 3, 30)}
    arrays["boxes"] = np.concatenate([corners, corners + 4 + reals(2, 30, 2)], -1)
    weights = {"table": reals(9, 3), "two": 2, "nine": 9, "yes": True}
    compare(tmp_path, nodes, arrays, weights | dict.fromkeys(("overlap", "least"), np.float32(0.3)))


@pytest.mark.slow
def test_resampling_and_pooling_at_any_size(tmp_path):
    window = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 1, 1], "ceil_mode": 1}
    nodes = [
        node("GridSample", "x grid", "a"),
        node("GridSample", "x grid", "b", padding_mode="reflection", mode="nearest"),
        node("Resize", "x - scales", "c", mode="linear", antialias=1),
        node("Resize", "x - scales", "d", mode="cubic"),
        node("AveragePool", "x", "e", **window),
        node("MaxPool", "x", "f", **window),
        node("Attention", "x x x", "g"),
        node("InstanceNormalization", "x pair pair", "h"),
        node("ArgMax", "x", "i", axis=2, select_last_index=1),
        node("Conv", "x taps", "j", strides=[1, 12], pads=[1, 1, 0, 0]),
    ]
    arrays = {"x": reals(1, 2, 7, 10), "grid": 1.5 * reals(1, 8, 3, 2)}
    dynamic = {"x": {2: "height"}, "grid": {1: "n"}}
    weights = {"scales": np.float32([1, 1, 0.5, 1.3]), "pair": reals(2), "taps": reals(3, 2, 2, 3)}
    compare(tmp_path, nodes, arrays, weights, dynamic, 23)


@pytest.mark.slow
def test_a_decoder_layer_in_onnx_runtime_s_own_ops(tmp_path):
    def fused(op, inputs, outputs, **attributes):
        return node(op, inputs, outputs, domain="com.microsoft", **attributes)

    heads = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1, "local_window_size": 4}
    nodes = [
        fused("GatherBlockQuantized", "table ids scales", "_x", block_size=16),
        fused("GroupQueryAttention", "_x - - keys values last total cos sin", "_a k v", **heads),
        fused("SkipSimplifiedLayerNormalization", "_a _a gain", "_b"),
        fused("RotaryEmbedding", "_b ids cos sin", "_c"),
        fused("MultiHeadAttention", "_c _c _c", "_d", num_heads=2, unidirectional=1),
        fused("BiasGelu", "_d gain", "y"),
    ]
    weights = {"table": np.arange(9 * 32).reshape(9, 32).astype(np.uint8), "gain": reals(32)}
    weights |= {"scales": reals(9, 4) / 8, "cos": reals(9, 8), "sin": reals(9, 8)}
    arrays = {"ids": np.array([[4, 0, 7]]), "last": np.int32([7]), "total": np.array(8, np.int32)}
    arrays |= {"keys": reals(1, 1, 5, 16), "values": reals(1, 1, 5, 16)}
    dynamic = {"ids": {1: "new"}, "keys": {2: "past"}, "values": {2: "past"}}
    assert "attention" in kinds_in(compare(tmp_path, nodes, arrays, weights, dynamic, atol=2e-5))


def test_a_fused_sine_reduces_any_angle_exactly(tmp_path, monkeypatch):
    # On some CPUs the cost model prefers a recipe that leaves the sine to IREE.
    monkeypatch.setattr(
        "profiler.models.planning.configs.ranked_candidates",
        lambda *given: [c for c in ranked_candidates(*given) if c.config.recipe == "blocked"],
    )
    scales = np.float32([1e-20, 1, 4, 3e4, 1e6, 1e38])[:, None]
    x, nodes = reals(6, 32) * scales, [node("MatMul", "x same", "_x"), node("Sin", "_x")]
    path = onnx_model(tmp_path / "m.onnx", nodes, {"x": x}, {"same": np.eye(32, dtype=np.float32)})
    error = built(path, tmp_path).load()(x) - np.sin(x.astype(np.float64))
    assert (abs(error) < 1e-6 * np.minimum(scales, 1)).all()
    assert "llvm.bitcast" in (tmp_path / "out" / "tuned_model.mlir").read_text()
