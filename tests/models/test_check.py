"""What the whole model's check catches, whom it blames, and what it admits that it skipped."""

import numpy as np
import pytest
import torch
from model_support import builds_of, built, node, onnx_model, reals

from profiler import ProfilerError
from profiler.models.checking import pieces
from profiler.models.checking.references import with_sensitivity
from profiler.models.dataflow import Probe
from profiler.models.samples import relative_error, varied
from profiler.models.signature import Input
from profiler.models.sources import Source
from profiler.operations.cases import Case


@pytest.mark.slow
def test_the_node_where_an_error_arises_is_blamed_and_nothing_is_written(tmp_path, faulty):
    # The curve's error is within the tolerance, until the subtraction cancels the rest.
    nodes = [
        node("Abs", "x", "a"),
        node("Tanh", "a", "b", name="curve"),
        node("Add", "b one", "c"),
        node("Sub", "c near", name="innocent"),
    ]
    x = 3 + reals(8, 8) / 100
    weights = {"one": np.float32(1), "near": np.float32(1 + np.tanh(3))}
    path = onnx_model(tmp_path / "model.onnx", nodes, {"x": x}, weights)

    def slightly_off(w, x):
        return w.Sigmoid(x + x) * 2.0001 - 1

    faulty("Tanh", slightly_off)
    with pytest.raises(
        ProfilerError, match=r"Runtime's values.*arises at 'curve', a Tanh"
    ) as caught:
        built(path, tmp_path, x, budget=None)
    assert caught.value.exit_status == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_an_ignored_length_is_caught_though_the_sample_s_lengths_are_full(tmp_path, faulty):
    nodes = [node("Less", "steps counts", "valid"), node("Where", "valid x zero")]
    inputs = {"x": reals(3, 6), "counts": np.full(1, 6)}
    weights = {"steps": np.arange(6), "zero": np.float32(0)}
    path = onnx_model(tmp_path / "model.onnx", nodes, inputs, weights)
    faulty("Where", lambda w, condition, x, other: x + other)
    with pytest.raises(ProfilerError, match="on varied inputs"):
        built(path, tmp_path, inputs=inputs, budget=None)


def test_a_varied_call_pads_masks_shortens_lengths_and_keeps_indices_and_settings():
    given = {
        "attention_mask": (np.ones((4, 9), np.int64), "i64"),
        "sequence_lens": (np.array([9, 7], np.int32), "i32"),
        "positions": (np.arange(1, 6), "i64"),
        "scales": (np.float32([1, 1, 2, 2]), "f32"),
        "x": (reals(4, 9), "f32"),
        "past": (reals(2, 0), "f32"),
    }
    inputs = [Input(name, array.shape, element) for name, (array, element) in given.items()]
    arrays = [array for array, _ in given.values()]
    mask, lengths, positions, scales, x, _ = changed = varied(inputs, arrays)
    assert [(a.shape, a.dtype) for a in changed] == [(a.shape, a.dtype) for a in arrays]
    assert mask[:, 0].all()
    assert not mask[:, -1].any()
    assert (np.diff(mask) <= 0).all()
    assert ((lengths >= 1) & (lengths < arrays[1])).all()
    assert (positions.tolist(), scales.tolist()) == ([1, 2, 3, 4, 5], [1, 1, 2, 2])
    assert sorted(x.flat) == sorted(arrays[4].flat) != list(x.flat) != list(arrays[4].flat)


@pytest.mark.parametrize(
    ("movements", "tolerances"),
    [
        ([2e-6, 0], [1e-4, 1e-4]),
        ([2e-4, 8e-4], [1e-3, 2e-3]),
        ([2e-2, 0], [1e-2, 1e-4]),
        ([1.0, 2e-6], [1e-4, 1e-4]),
    ],
)
def test_only_a_reference_that_rounding_moves_widens_the_tolerance(movements, tolerances):
    ones = np.ones(5, np.float32)
    cases = [Case("", [], [ones], relative=1e-4) for _ in movements]
    widened = with_sensitivity(cases, [[ones + np.float32(each)] for each in movements])
    assert [case.relative for case in widened] == pytest.approx(tolerances, rel=0.01)


def test_a_piece_that_cannot_be_checked_alone_is_reported(tmp_path, monkeypatch):
    def refuse(*_):
        raise NotImplementedError("a reduction")

    monkeypatch.setattr(pieces, "Interpreter", refuse)
    path = onnx_model(tmp_path / "model.onnx", [node("MatMul", "x x")], {"x": reals(32, 32)})
    result = built(path, tmp_path, budget=None)
    assert result.checks.replacements == 0
    assert result.checks.unchecked == {
        result.ops[0].name: "the interpreter cannot evaluate a reduction"
    }


def test_a_narrow_type_that_is_only_moved_does_not_loosen_the_tolerance(tmp_path, compiler):
    def tolerance(*first):
        nodes = [*first, node("Cast", "h", "wide", to=1), node("Mul", "wide x")]
        inputs = {"x": reals(8, 8), "w": reals(8, 8).astype(np.float16)}
        builds = builds_of(onnx_model(tmp_path / "m.onnx", nodes, inputs), tmp_path, compiler)
        return relative_error(builds.elements)

    assert tolerance(node("Transpose", "w", "h")) == 1e-4
    assert tolerance(node("Cast", "x", "n", to=10), node("Max", "n w", "h")) == 2**-7


@pytest.mark.slow
def test_a_nudge_moves_each_source_a_little_and_leaves_its_weights_alone(tmp_path):
    module, x = torch.nn.Linear(32, 32), reals(4, 32)
    path = onnx_model(tmp_path / "m.onnx", [node("MatMul", "x w")], {"x": x}, {"w": reals(32, 32)})
    for given in (path, torch.export.export(module, (torch.from_numpy(x),))):
        with Source(given) as source:
            ((before,),) = source.reference([[x]]).outputs
            ((moved,),) = source.probed([[x]], Probe(is_nudged=True))
            assert 0 < abs(moved - before).max() < 1e-5
            np.testing.assert_array_equal(source.reference([[x]]).outputs[0][0], before)
