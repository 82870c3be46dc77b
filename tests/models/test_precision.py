"""Narrowed models: their kernels, their error, their check and their plans."""

import json
from dataclasses import replace

import numpy as np
import pytest
from model_support import (
    assert_close,
    built,
    kinds_in,
    node,
    onnx_model,
    reals,
    source_outputs,
    write_json,
)

import profiler
from profiler import ProfilerError
from profiler.models.measuring.precision import trying
from profiler.models.narrowing import groups
from profiler.models.rewriting import pieces
from profiler.recipes.cpu.fused import FusedLayers
from profiler.recipes.cpu.microkernels.bfloat16 import EmulatedPairs
from profiler.recipes.cpu.sinks.zero_points import ZeroPoints


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def error_of(model, path, samples):
    """The worst output's mean relative L2 error against ONNX Runtime."""
    pairs = [zip(model.run(s).values(), source_outputs(path, **s), strict=True) for s in samples]
    errors = [[np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in own] for own in pairs]
    return np.mean(errors, 0).max()


def perceptron(path, rows=24, seed=0):
    """Two products share the input, and one of them has its weights transposed."""
    nodes = [
        node("MatMul", "x up", "a"),
        node("Gemm", "x gate bias", "b", transB=1),
        node("Relu", "b", "c"),
        node("Mul", "a c", "d"),
        node("MatMul", "d down"),
    ]
    shapes = {"up": (64, 96), "gate": (96, 64), "bias": (96,), "down": (96, 40)}
    weights = {name: normal(seed + n, *shape) / 8 for n, (name, shape) in enumerate(shapes.items())}
    weights["up"][5] /= 100
    weights["gate"][:, 5] /= 100
    return onnx_model(path, nodes, {"x": (np.float32, (rows, 64))}, weights)


def rows_with_an_outlier(seed, rows=24):
    x = normal(seed, rows, 64)
    x[:, 5] = 100 * x[:, 5] + 300
    return {"x": x}


def convolutions(path):
    nodes = [
        node("Conv", "x first bias", "a", pads=[1] * 4),
        node("Relu", "a", "b"),
        node("Conv", "b each", "c", pads=[1] * 4, group=32, strides=[2, 2]),
        node("Conv", "c last"),
    ]
    shapes = {"first": (32, 4, 3, 3), "bias": (32,), "each": (32, 1, 3, 3), "last": (16, 32, 1, 1)}
    weights = {name: normal(n, *shape) / 4 for n, (name, shape) in enumerate(shapes.items())}
    return onnx_model(path, nodes, {"x": (np.float32, (2, 4, 10, 10))}, weights)


def images(seeds):
    return [{"x": normal(seed, 2, 4, 10, 10)} for seed in seeds]


def forms_in(result):
    return [part.precision for part in result.precision.parts]


@pytest.fixture
def emulated_bf16(monkeypatch):
    """The cost model then takes the emulated instruction for a fast one."""
    monkeypatch.setattr(EmulatedPairs, "rate", 1.01)
    groups._has_kernel.cache_clear()


def test_int8_needs_no_samples_and_takes_a_range_of_rows(tmp_path):
    path = perceptron(tmp_path / "m.onnx", "rows")
    result = built(path, tmp_path, precision="int8", dims={"rows": "1..40"})
    assert forms_in(result) == ["int8", "int8"]
    assert kinds_in(result) == {"quantized_matmul", "block_quantize"}
    assert sum(op.count for op in result.ops if "block_quantize" in op.name) == 2
    samples = [{"x": normal(rows, rows, 64) * rows} for rows in (1, 7, 40)]
    assert 0.002 < error_of(result.load(), path, samples) < 0.025
    x = normal(0, 3, 64)
    x[1, 9], x[2] = np.nan, 0
    y = result.load().run({"x": x})["y"]
    assert np.isnan(y[1]).all()
    assert np.isfinite(y[0]).all()
    assert not y[2].any()


def test_few_rows_narrow_only_their_weights(tmp_path):
    path = perceptron(tmp_path / "m.onnx", 2)
    result = built(path, tmp_path, precision="int8")
    assert forms_in(result) == ["int8_weights"] * 2
    assert kinds_in(result) == {"block_matmul"}
    assert 0.001 < error_of(result.load(), path, [{"x": normal(0, 2, 64)}]) < 0.02


@pytest.mark.slow
def test_a_plan_may_give_each_part_another_form(tmp_path):
    path = perceptron(tmp_path / "m.onnx", 2)
    built(path, tmp_path, precision="int8")
    document = json.loads((tmp_path / "out/tuned.json").read_text())
    for part, form in zip(
        document["precision"]["parts"], ["bf16_weights", "int4_weights"], strict=True
    ):
        part["precision"] = form
    result = built(path, tmp_path, tuned=write_json(tmp_path / "plan.json", document))
    assert {"_f32t_bf16t_", "_i4_"} == {
        word for word in ("_f32t_bf16t_", "_i4_") for op in result.ops if word in op.name
    }
    assert 0.02 < error_of(result.load(), path, [{"x": normal(0, 2, 64)}]) < 0.2


@pytest.mark.slow
def test_calibration_tames_an_outlier_and_is_kept_with_the_plan(tmp_path):
    path, samples = perceptron(tmp_path / "m.onnx"), tmp_path / "samples"
    samples.mkdir()
    for seed in range(6):
        np.savez(samples / f"{seed}.npz", **rows_with_an_outlier(seed))
    unseen = list(map(rows_with_an_outlier, range(10, 16)))
    assert error_of(built(path, tmp_path, precision="int8").load(), path, unseen) > 0.2
    result = built(path, tmp_path, precision="int8", inputs=samples, budget=None)
    error, account = error_of(result.load(), path, unseen), result.precision
    assert error < 0.02
    assert account.error == pytest.approx(error, rel=0.2)
    assert (account.choosing_samples, account.judging_samples) == (3, 3)
    assert result.checks.replacements == 5
    assert not result.checks.unchecked

    plan = (tmp_path / "out/tuned.json").rename(tmp_path / "plan.json")
    assert error_of(built(path, tmp_path, tuned=plan).load(), path, unseen) == error
    assert (
        error_of(built(path, tmp_path, tuned=plan, precision="exact").load(), path, unseen) < 1e-5
    )
    retrained = perceptron(tmp_path / "retrained.onnx", seed=7)
    with pytest.raises(ProfilerError, match="calibrated for other weights"):
        built(retrained, tmp_path, tuned=plan)
    again = built(retrained, tmp_path, tuned=plan, inputs=samples, budget=None)
    assert error_of(again.load(), retrained, unseen) < 0.02
    with pytest.raises(ProfilerError, match="a model with other products"):
        built(convolutions(tmp_path / "other.onnx"), tmp_path, tuned=plan)


@pytest.mark.slow
def test_a_convolution_of_joined_channels_in_int8(tmp_path):
    nodes = [
        node("Tanh", "x", "bent"),
        node("Concat", "x bent", "joined", axis=1),
        node("Conv", "joined filters", pads=[1] * 4),
    ]
    inputs, weights = {"x": (np.float32, (2, 4, 10, 10))}, {"filters": normal(0, 16, 8, 3, 3)}
    path = onnx_model(tmp_path / "m.onnx", nodes, inputs, weights)
    result = built(path, tmp_path, precision="int8")
    assert forms_in(result) == ["int8"]
    assert 0.002 < error_of(result.load(), path, images(range(3))) < 0.04


@pytest.mark.slow
@pytest.mark.parametrize("count", [0, 8])
def test_convolutions_in_int8(tmp_path, count):
    path = convolutions(tmp_path / "m.onnx")
    result = built(
        path, tmp_path, precision="int8", inputs=images(range(count)), budget=None if count else 0
    )
    assert forms_in(result) == ["int8"] * 3
    assert not result.problems
    assert kinds_in(result) == {"quantized_conv2d", "quantized_depthwise_conv2d"} | (
        set() if count else {"dynamic_quantize"}
    )
    assert 0.002 < error_of(result.load(), path, images(range(20, 24))) < 0.04


@pytest.mark.slow
def test_auto_leaves_exact_the_part_that_harms_most(tmp_path, monkeypatch):
    """The second output is a small difference of large sums."""
    nodes = [node("MatMul", "x w"), node("MatMul", "z pairs", "difference")]
    pairs = np.concatenate([normal(1, 32, 48), -normal(1, 32, 48)])
    inputs = dict.fromkeys("xz", (np.float32, (24, 64)))
    weights = {"w": normal(0, 64, 48), "pairs": pairs}
    path = onnx_model(tmp_path / "m.onnx", nodes, inputs, weights, ("y", "difference"))

    def sample(seed):
        z = np.tile(normal(seed + 50, 24, 32), 2) + normal(seed + 100, 24, 64) / 50
        return {"x": normal(seed, 24, 64), "z": z}

    # Parts so small save no time.
    monkeypatch.setattr(trying.Switchboard, "_saved_ms", lambda *_: 1e-4)
    monkeypatch.setattr("profiler.models.measuring.contest.Contest.speedup_of", lambda *_: None)
    monkeypatch.setattr(groups, "has_bf16", lambda target: False)
    options = {"precision": "auto", "inputs": list(map(sample, range(8))), "budget": None}
    result = built(path, tmp_path, max_error=0.02, **options)
    assert forms_in(result) == ["int8", "f32"]
    assert 0.002 < error_of(result.load(), path, list(map(sample, range(20, 24)))) < 0.02
    assert result.precision.parts[0].error == pytest.approx(result.precision.error, rel=0.2)

    def signs_agree(outputs, expected):
        return np.mean(np.sign(outputs[1]) == np.sign(expected[1]))

    result = built(path, tmp_path, max_error=0.3, metric=signs_agree, **options)
    assert forms_in(result) == ["int8", "int8"]
    assert result.precision.is_metric
    assert 0.01 < result.precision.error < 0.3


@pytest.mark.slow
def test_a_wrong_kernel_is_caught_though_it_errs_less_than_int8_does(tmp_path, monkeypatch):
    start = ZeroPoints.start

    def off_by_a_little(self, tile):
        return [self.code.add(each, self.code.repeated(200)) for each in start(self, tile)]

    monkeypatch.setattr(ZeroPoints, "start", off_by_a_little)
    result = built(perceptron(tmp_path / "m.onnx"), tmp_path, precision="int8", budget=None)
    products = [op for op in result.ops if "quantized_matmul" in op.name]
    assert products
    assert all("failed its check" in op.reason for op in products)


@pytest.mark.slow
def test_a_fault_between_the_kernels_leaves_the_exact_build(tmp_path, monkeypatch):
    piece_of = pieces.piece_of

    def with_a_wrong_sign(graph, match, views=()):
        piece = piece_of(graph, match, views)
        if piece.operation.kind != "quantized_matmul":
            return piece
        steps = [replace(s, op=s.op.replace("addf", "subf")) for s in piece.epilogue.steps]
        return replace(piece, epilogue=replace(piece.epilogue, steps=tuple(steps)))

    monkeypatch.setattr(pieces, "piece_of", with_a_wrong_sign)
    path = perceptron(tmp_path / "m.onnx")
    result = built(path, tmp_path, precision="int8", budget=None)
    assert "roundings explain" in result.problems["narrowed"]
    assert not result.precision.narrowed
    assert error_of(result.load(), path, [{"x": normal(0, 24, 64)}]) < 1e-5


@pytest.mark.slow
def test_bf16_stays_narrow_from_the_projections_into_attention(tmp_path, emulated_bf16):
    nodes = []
    for name, order in {"q": [0, 2, 1, 3], "k": [0, 2, 3, 1], "v": [0, 2, 1, 3]}.items():
        nodes.append(node("MatMul", f"x {name}_weights", f"{name}_flat"))
        nodes.append(node("Reshape", f"{name}_flat heads", f"{name}_split"))
        nodes.append(node("Transpose", f"{name}_split", name, perm=order))
    nodes += [node("MatMul", "q k", "scores"), node("Softmax", "scores", "shares")]
    nodes.append(node("MatMul", "shares v"))
    weights = {f"{name}_weights": normal(n, 32, 32) / 10 for n, name in enumerate("qkv")}
    weights["heads"] = np.array([0, 0, 2, 16])
    path = onnx_model(tmp_path / "m.onnx", nodes, {"x": (np.float32, (1, "n", 32))}, weights)
    result = built(path, tmp_path, precision="bf16", dims={"n": "1..40"}, budget=None)
    assert forms_in(result) == ["bf16", "bf16"]
    assert not result.problems
    assert kinds_in(result) == {"matmul", "attention"}
    assert all("bf16" in op.name for op in result.ops)
    assert sum("elementwise" in row.name for row in result.profile.dispatches) == 1  # The input's.
    assert 5e-4 < error_of(result.load(), path, [{"x": normal(0, 1, 37, 32)}]) < 0.01


@pytest.mark.slow
def test_bf16_layers_are_fused_and_an_infinity_stays_in_its_windows(
    tmp_path, emulated_bf16, monkeypatch
):
    monkeypatch.setattr(FusedLayers, "is_worth_guessing", lambda *_: True)
    nodes = [
        node("Conv", "x stem", "y", strides=[2, 2]),
        node("Conv", "y widen", "wide"),
        node("Relu", "wide", "bent"),
        node("Conv", "bent taps", "slid", group=24, pads=[1] * 4),
        node("Conv", "slid narrow", "thin"),
        node("Add", "thin y", "z"),
    ]
    shapes = {"stem": (16, 3, 3, 3), "widen": (24, 16, 1, 1), "taps": (24, 1, 3, 3)}
    weights = {name: reals(*s) for name, s in (shapes | {"narrow": (16, 24, 1, 1)}).items()}
    x = reals(1, 3, 15, 17)
    path = onnx_model(tmp_path / "m.onnx", nodes, {"x": x}, weights, ["y", "z"])
    result = built(path, tmp_path, precision="bf16", budget=None)
    assert forms_in(result) == ["bf16"] * 4
    assert {op.config.recipe for op in result.ops if op.applied} == {"direct", "fused"}
    assert_close(list(result.load()(x)), source_outputs(path, x=x), 0.02)
    # A row of a window has nine elements, and its last word ends in the next pixel.
    x[0, 0, 5, 3] = np.inf
    np.testing.assert_array_equal(
        np.isfinite(result.load()(x)[0]), np.isfinite(source_outputs(path, x=x)[0])
    )


@pytest.mark.slow
def test_bf16_convolutions(tmp_path, emulated_bf16):
    path = convolutions(tmp_path / "m.onnx")
    result = built(path, tmp_path, precision="bf16")
    assert forms_in(result) == ["bf16"] * 3
    assert kinds_in(result) == {"conv2d", "depthwise_conv2d"}
    assert any(op.config.word("micro") for op in result.ops)
    assert 5e-4 < error_of(result.load(), path, images([0])) < 0.01


@pytest.mark.parametrize(
    ("arch", "rows", "forms", "micro"),
    [
        ("znver4", 24, "bf16", "vdpbf16ps"),
        ("znver3", 24, "f32", ""),
        ("znver3", 2, "bf16_weights", ""),
    ],
)
def test_bf16_follows_the_target(tmp_path, arch, rows, forms, micro):
    result = built(perceptron(tmp_path / "m.onnx", rows), tmp_path, precision="bf16", cpu_arch=arch)
    assert forms_in(result) == [forms] * 2
    assert {op.config.word("micro") for op in result.ops} == {micro}
    assert any("slower than f32" in note for note in result.notes) == (not micro)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int7"}, "precision"),
        ({"max_error": 0.1}, "--precision=auto. Add that"),
        ({"precision": "auto", "max_error": float("nan")}, "0 or more"),
        ({"precision": "auto", "budget": None}, "made-up inputs"),
        ({"precision": "auto", "budget": None, "inputs": images([0])}, "one sample cannot"),
        ({"precision": "auto", "inputs": images([0, 1])}, "--budget=0 runs nothing"),
        (
            {"precision": "int8", "inputs": [*images([0]), {"x": normal(0, 3)}]},
            "sample 1: its input x.* need --dim",
        ),
        ({"precision": "int8", "inputs": [normal(0, 3)]}, "must be a dict"),
    ],
)
def test_refusals(tmp_path, options, message):
    with pytest.raises(ProfilerError, match=message):
        built(convolutions(tmp_path / "m.onnx"), tmp_path, **options)
    assert not (tmp_path / "out/model.vmfb").exists()


def test_a_folder_without_samples_is_refused(tmp_path):
    (tmp_path / "._0.npz").write_bytes(b"")
    with pytest.raises(ProfilerError, match=r"holds no \.npz file"):
        profiler.tune_model(convolutions(tmp_path / "m.onnx"), inputs=tmp_path)


@pytest.mark.slow
def test_a_model_in_bf16_attends_in_bf16_and_all_its_pieces_are_checked(tmp_path, emulated_bf16):
    import torch

    class Attention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.projections = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in "qkv")

        def forward(self, x):
            heads = (each(x).view(1, -1, 2, 32).transpose(1, 2) for each in self.projections)
            return torch.nn.functional.scaled_dot_product_attention(*heads)

    x = torch.tensor(normal(0, 1, 128, 64)).bfloat16()
    result = built(Attention().bfloat16(), tmp_path, x, budget=None)
    assert kinds_in(result) == {"matmul", "attention"}
    assert all("bf16" in op.name and op.config.word("micro") for op in result.ops)
    assert (result.checks.replacements, result.problems) == (4, {})
