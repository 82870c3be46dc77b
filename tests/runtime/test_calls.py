"""What a call takes and gives back."""

import gc

import numpy as np
import pytest
from iree.compiler import ir
from runtime_support import WEIGHTS, aligned, rows

import profiler
from profiler import ProfilerError, TensorInfo
from profiler.models.delivery.interface import read_only_inputs
from profiler.runtime.device import Device
from profiler.runtime.inputs import converted


@pytest.fixture(scope="module")
def model(product):
    return profiler.load(product, threads=1)


def test_run_takes_and_gives_dicts(model):
    assert model.inputs == [TensorInfo("arg0", ("arg0.0", 64), np.dtype(np.float32))]
    assert model.outputs == [TensorInfo("output0", ("arg0.0", 64), np.dtype(np.float32))]
    assert [each.dtype for each in model.aliases.outputs] == [np.int32] * 3
    for x in (rows(3), rows(8)[::2]):
        outputs = model.run({"arg0": x})
        assert list(outputs) == ["output0"]
        np.testing.assert_array_equal(outputs["output0"], x @ WEIGHTS, strict=True)


@pytest.mark.parametrize(
    ("feed", "cause"),
    [
        ({}, "Missing: arg0"),
        ({0: rows(1)}, "unknown input 0"),
        ([rows(1)], "takes a dict of inputs, not a list"),
        ({"arg0": [[1], [1, 2]]}, "arg0 is not an array"),
        ({"arg0": None}, "was given object"),
        ({"arg0": rows(1).astype(str)}, "was given <U"),
        ({"arg0": rows(1) * 1j}, "was given complex64"),
    ],
)
def test_a_malformed_feed_is_refused_by_its_cause(model, feed, cause):
    with pytest.raises(ProfilerError, match=cause):
        model.run(feed)


@pytest.mark.parametrize(
    "patch",
    [
        [0.5, 1],
        [np.nan, 1],
        [np.inf, 1],
        [2**53 + 1, 1.0],
        np.array([2.0**63, 1]),
        np.array([2**63, 1], np.uint64),
    ],
)
def test_a_value_that_an_integer_input_cannot_hold_is_refused(model, patch):
    with pytest.raises(ProfilerError, match=r"arg1 is int64 .* a value that it cannot hold"):
        model.patched(np.arange(16), patch)


def test_integers_are_converted_up_to_the_ends_of_their_range():
    for element, low, high in (("i1", 0, 1), ("ui8", 0, 255), ("i32", -(2**31), 2**31 - 1)):
        for dtype in (np.int64, np.float64):
            assert converted(np.array([low, high], dtype), element).tolist() == [low, high]
            assert converted(np.array([low - 1], dtype), element) is None
            assert converted(np.array([high + 1], dtype), element) is None


@pytest.mark.parametrize("threads", [1, 2])
def test_a_result_is_not_copied_never_changes_and_outlives_its_model(product, threads):
    model, inputs = profiler.load(product, threads=threads), [rows(5, seed) for seed in range(20)]
    results = [model(x)[1:] for x in inputs]
    owner = results[0]
    while isinstance(owner, np.ndarray):
        assert not owner.flags.owndata
        owner = owner.base
    results[0][:] += 1
    results[0][:] -= 1
    del model, owner
    gc.collect()
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result, x[1:] @ WEIGHTS)


def test_results_share_no_memory_with_inputs_or_with_each_other(model):
    x = aligned(np.arange(16, dtype=np.int32))
    same, first, second = model.aliases(x)
    x[:] = first[:] = -1
    assert (same.tolist(), second.tolist()) == (list(range(16)), list(range(0, 32, 2)))
    assert [each.shape for each in model.aliases(x[:0])] == [(0,)] * 3


def test_only_an_input_that_is_unaligned_or_strided_is_copied(model, monkeypatch):
    copied, copy_of, x = [], Device.copy_of, aligned(rows(8))
    monkeypatch.setattr(Device, "copy_of", lambda *a: copied.append(len(a[1])) or copy_of(*a))
    shifted = x.reshape(-1)[1:65].reshape(1, 64)
    x.flags.writeable = False
    for given in (x, model(x), shifted, x[::2]):
        np.testing.assert_array_equal(model(given), given @ WEIGHTS)
    assert copied == [1, 4]


@pytest.mark.parametrize(
    ("attribute", "body", "read_only"),
    [
        ("", "%z = linalg.matmul ins(%x, %y : T, T) outs(%empty : T) -> T", [0, 1]),
        ("", "%z = linalg.matmul ins(%x, %x : T, T) outs(%y : T) -> T", [0]),
        (
            "",
            "%copy = linalg.copy ins(%x : T) outs(%empty : T) -> T\n"
            "%z = tensor.insert_slice %y into %copy[0, 0] [4, 4] [1, 1] : T into T",
            [1],
        ),
        (
            "",
            "%zero = arith.constant 0.0 : f32\n"
            "%part = tensor.splat %zero : tensor<13xf32>\n"
            "%z = linalg.pack %part padding_value(%zero : f32) inner_dims_pos = [0] "
            "inner_tiles = [4] into %y : tensor<13xf32> -> T",
            [0],
        ),
        ("{iree.abi.output = 0 : index}", "%z = tensor.cast %y : T to T", None),
    ],
)
def test_an_input_that_may_become_a_destination_is_copied(attribute, body, read_only):
    text = f"""func.func @main(%x: T {attribute}, %y: T) -> T {{
      %empty = tensor.empty() : T
      {body}
      return %z : T
    }}"""
    module = ir.Module.parse(text.replace("T", "tensor<4x4xf32>"), ir.Context())
    assert read_only_inputs(module).get("main") == read_only


def test_an_input_is_never_overwritten(model):
    x = aligned(np.arange(16))
    assert model.patched(x, [-1, -2])[:3].tolist() == [-1, -2, 2]
    assert x.tolist() == list(range(16))


def test_a_module_s_own_run_comes_first_and_its_state_spoils_no_earlier_result(counter):
    model, x = profiler.load(counter), aligned(np.ones(16, np.int32))
    assert [each[0] for each in [model.run(x), model(x), model.run(x)]] == [1, 2, 3]
