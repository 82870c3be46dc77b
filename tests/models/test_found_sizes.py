"""Sizes that depend on values, the kinds that come with them, and random ops."""

import numpy as np
import pytest
from model_support import assert_close, built, kinds_in, node, onnx_model, reals, source_outputs
from support import CPU, failures

from profiler import Operation, ProfilerError
from profiler.generators.configs import candidates
from profiler.recipes.config import DEFAULT_CONFIG


def integers(**lists):
    return {name: np.int64(each) for name, each in lists.items()}


@pytest.mark.slow
def test_free_products_and_suppression_are_right_on_their_own(compiler, runner):
    names = ["free_matmul_2x1..20x1..70x1..300_f32", "suppression_1..2x3x1..400_f32"]
    names += ["top_k_1..2x1..400_f32_top7"]
    configs = {}
    for operation in map(Operation.parse, names):
        assert Operation.parse(operation.name) == operation
        best = candidates(operation, CPU)[0].config
        configs[operation] = [DEFAULT_CONFIG, best.but(gm=2)]
    assert failures(compiler, runner, configs) == {}


@pytest.mark.slow
def test_kernels_follow_a_suppression_that_may_keep_nothing(tmp_path):
    nodes = [
        node("NonMaxSuppression", "boxes scores most overlap least", "kept"),
        node("Gather", "kept two", "_numbers", axis=1),
        node("Gather", "boxes _numbers", "_chosen", axis=1),
        node("MatMul", "_chosen weights", "_logits"),
        node("Softmax", "_logits"),
        node("ReduceSum", "_logits one", "total"),
    ]
    arrays = {"boxes": reals(1, 90, 4), "scores": reals(1, 3, 90), "least": reals(1)}
    weights = {"overlap": np.float32([0.3]), "weights": reals(4, 24)}
    weights |= integers(most=[20], two=2, one=[1])
    path = onnx_model(tmp_path / "m.onnx", nodes, arrays, weights, ["kept", "y", "total"])
    result = built(path, tmp_path)
    assert kinds_in(result) == {"suppression", "matmul", "softmax"}
    model = result.load()
    for least, is_empty in ((0.9, False), (2, True), (-2, False), (2, True)):
        arrays["least"] = np.float32([least])
        expected = source_outputs(path, **arrays)
        assert (expected[0].size == 0) == is_empty
        assert_close(list(model(**arrays)), expected)


@pytest.mark.slow
def test_a_predicted_duration_with_noise_is_checked_and_draws_anew(tmp_path):
    nodes = [
        node("Ceil", "durations", "_whole"),
        node("Cast", "_whole", "_counts", to=7),
        node("CumSum", "_counts zero", "_ends"),
        node("ReduceMax", "_ends", "_frames", keepdims=0),
        node("Range", "zero _frames one", "_times"),
        node("Unsqueeze", "_ends ones", "_column"),
        node("Less", "_times _column", "_is_before"),
        node("Cast", "_is_before", "_path", to=1),
        node("MatMul", "x _path", "_stretched"),
        node("Conv", "_stretched filters", "y", pads=[1, 1]),
        node("RandomNormalLike", "y", "noise", scale=2.0, mean=1.0),
        node("RandomUniform", "", "even", shape=[3, 9000], low=-1.0),
    ]
    inputs = {"x": (np.float32, [1, 8, "tokens"]), "durations": (np.float32, ["tokens"])}
    weights = {"filters": reals(16, 8, 3), **integers(zero=0, one=1, ones=[1])}
    path = onnx_model(tmp_path / "m.onnx", nodes, inputs, weights, ["y", "noise", "even"])
    sample = reals(1, 8, 5), np.float32([1.5, 3, 0.2, 7, 2])
    result = built(path, tmp_path, *sample, dims={"tokens": "1..20"}, budget=None)
    assert kinds_in(result) == {"free_matmul", "conv1d"}
    assert "not checked" not in str(result.notes)
    model, arrays = result.load(), {"x": reals(1, 8, 13), "durations": 300 * abs(reals(13))}
    (y, noise, even), (_, again, _) = model(**arrays), model(**arrays)
    assert_close(y, source_outputs(path, **arrays)[:1])
    np.testing.assert_allclose([noise.mean(), noise.std()], [1, 2], atol=0.05)
    np.testing.assert_allclose([even.min(), even.mean(), even.max()], [-1, 0, 1], atol=0.02)
    for first, second in ((noise, again), (even.flat[:-8191], even.flat[8191:])):
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.03
    for durations in (0, -1, 1e9):
        with pytest.raises(ProfilerError, match=r"computes from values must be in 1\.\."):
            model(reals(1, 8, 1), np.float32([durations]))


def test_masks_counts_and_assignments_to_slices(tmp_path):
    nodes = [
        node("Greater", "x least", "_mask"),
        node("NonZero", "_mask", "_places"),
        node("Transpose", "_places", "_pairs"),
        node("GatherND", "x _pairs", "picked"),
        node("Abs", "count", "_k"),
        node("TopK", "x _k", "top _order"),
        node("TopK", "x two", "_least order", axis=0, largest=0),
        node("Unsqueeze", "rows last", "_rows"),
        node("Expand", "column sizes", "_spread"),
        node("Unsqueeze", "_spread last", "_columns"),
        node("Concat", "_rows _columns", "_indices", axis=-1),
        node("ScatterND", "x _indices update", "assigned"),
    ]
    arrays = {"x": reals(3, 7), "least": reals(1), "count": np.int64([2]), "update": reals(3, 1)}
    weights = integers(rows=[[0], [1], [2]], column=[4], sizes=[3, 1], last=[-1], two=[2])
    path = onnx_model(
        tmp_path / "m.onnx", nodes, arrays, weights, ["picked", "top", "order", "assigned"]
    )
    result = built(path, tmp_path)
    assert {op.name.split()[0]: op.reason for op in result.ops} == {
        "iree_linalg_ext.sort": "IREE sorts in quadratic time",
        "top_k_7x3_f32_top2": "",
    }
    model = result.load()
    for least, count in ((0, 2), (1, 7), (-1, 0)):
        arrays |= {"least": np.float32([least]), "count": np.int64([count])}
        assert_close(list(model(**arrays)), source_outputs(path, **arrays))
