"""Sessions, which feed a model's state back to it."""

import numpy as np
import pytest
from model_support import assert_close, built, node, onnx_model, reals

import profiler
from profiler import ProfilerError
from profiler.runtime.device import Device, views_of
from profiler.runtime.session import state_pairs
from profiler.runtime.sharing import Storage

TABLE, IDS = (
    reals(20, 16),
    np.array([[3, 1, 4, 1, 5, 9, 2, 6, 5, 3], [2, 7, 1, 8, 2, 8, 1, 8, 2, 8]]),
)
CACHE = {"past_key_values.0.key": "present.0.key"}
ZEROS = {"h_in": np.zeros((2, 16))}


@pytest.fixture(scope="module", params=[False, None], ids=["copying", "in place"])
def model(request, tmp_path_factory):
    """`y` sums the cache, and `total` is a recurrent sum of the same embeddings."""
    nodes = [
        node("Gather", "table ids", "new", name="embedding"),
        node("Concat", "past_key_values.0.key new", "present.0.key", axis=1),
        node("ReduceSum", "present.0.key one", "y", keepdims=0),
        node("ReduceSum", "new one", "added", keepdims=0),
        node("Add", "h_in added", "h_out"),
        node("Neg", "h_out", "negated"),
    ]
    inputs = {
        "ids": (np.int64, ["batch", "tokens"]),
        "past_key_values.0.key": (np.float32, ["batch", "past", 16]),
        "h_in": (np.float32, ["batch", 16]),
    }
    folder, outputs = tmp_path_factory.mktemp("decoder"), ["y", "present.0.key", "h_out", "negated"]
    path = onnx_model(folder / "m.onnx", nodes, inputs, {"table": TABLE, "one": [1]}, outputs)
    dims = {"batch": (1, 2), "tokens": (1, 4), "past": (0, 7)}
    return built(path, folder, dims=dims, cache_in_place=request.param).load()


def summed(ids):
    return TABLE[ids].sum(1)


def test_sessions_keep_their_own_state_and_never_copy_it(model, monkeypatch):
    sessions, copied, copy_of = [model.session(), model.session()], [], Device.copy_of
    assert [each.name for each in (*sessions[0].inputs, *sessions[0].outputs)] == [
        "ids",
        "y",
        "negated",
    ]
    for start, stop in ((0, 4), (4, 5), (5, 7)):
        for session, ids in zip(sessions, (IDS, IDS[1:]), strict=True):
            outputs, expected = session.run({"ids": ids[:, start:stop]}), summed(ids[:, :stop])
            assert_close(list(outputs.values()), [expected, -expected])
            assert session.length == stop
        monkeypatch.setattr(Device, "copy_of", lambda *a: copied.append(a[1].dtype) or copy_of(*a))
    assert np.float32 not in copied


def test_a_full_cache_or_a_bad_call_leaves_the_session_usable(model):
    session = model.session(CACHE)
    for start in (0, 4):
        session.run({"ids": IDS[:, start : start + 4], **ZEROS})
    with pytest.raises(
        ProfilerError, match=r"cache is full: it holds 8 .* past was built for 0..7"
    ):
        session.run({"ids": IDS[:, :1], **ZEROS})
    session.rewind(3)
    for feed, cause in (
        ({"ids": [[20], [0]], **ZEROS}, "its node 'embedding'"),
        ({"ids": IDS[:, :1]}, "Missing: h_in"),
        ({"past_key_values.0.key": 0}, "is state, which the session feeds"),
    ):
        with pytest.raises(ProfilerError, match=cause):
            session.run(feed)
    assert_close(session.run({"ids": IDS[:, 3:5], **ZEROS})["y"], [summed(IDS[:, :5])])
    for length in (-1, 6, 1.5):
        with pytest.raises(ProfilerError, match="cannot rewind to"):
            session.rewind(length)


def test_a_recurrent_state_can_be_reset_but_not_rewound(model):
    session = model.session()
    session.run({"ids": IDS[:, :3]})
    with pytest.raises(ProfilerError, match="cannot rewind h_in"):
        session.rewind(2)
    session.reset()
    assert_close(session.run({"ids": IDS[:1, :2]})["negated"], [-summed(IDS[:1, :2])])


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"h": "h_out"}, "unknown input 'h'"),
        ({"h_in": "h"}, "unknown output 'h'"),
        ({"ids": "y"}, "cannot be the next ids"),
    ],
)
def test_a_pair_that_does_not_fit_is_refused(model, state, cause):
    with pytest.raises(ProfilerError, match=cause):
        model.session(state)


def test_pairs_are_found_by_name(product):
    pairs = {"past_key3": "present_key3", "past.1": "present.1", "c": "new_c", **CACHE}
    assert state_pairs([*pairs, "x", "past_length"], [*pairs.values(), "y"]) == pairs
    with pytest.raises(ProfilerError, match="of the inputs arg0 and the outputs output0"):
        profiler.load(product).session()


def test_the_model_itself_still_takes_and_gives_its_cache(model):
    past = TABLE[IDS[:, :3]]
    outputs = model.run({"ids": IDS[:, 3:5], "past_key_values.0.key": past, **ZEROS})
    np.testing.assert_array_equal(outputs["present.0.key"], TABLE[IDS[:, :5]])
    assert list(model.functions) == ["main"]


@pytest.mark.parametrize("model", [None], indirect=True)
def test_the_module_appends_to_the_session_s_own_memory(model, monkeypatch):
    others, addresses = Storage.other_results, set()

    def watched(storage, results):
        addresses.add(views_of(results)[1].map().asarray([1], np.dtype("u1")).ctypes.data)
        return others(storage, results)

    monkeypatch.setattr(Storage, "other_results", watched)
    session = model.session()
    for start in range(3):
        session.run({"ids": IDS[:, start : start + 1]})
    assert addresses == {session._in_place._storage.arrays[1].ctypes.data}


def test_a_model_with_no_cache_is_refused(tmp_path):
    path = onnx_model(tmp_path / "m.onnx", [node("Neg", "x")], {"x": reals(2)})
    with pytest.raises(ProfilerError, match="has no cache to keep in place"):
        built(path, tmp_path, cache_in_place=True)


@pytest.mark.slow
def test_attention_over_a_cache_in_place_gives_pytorch_s_values(tmp_path):
    import torch

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.project = torch.nn.Linear(64, 8 * 16)

        def forward(self, x, keys, values):
            heads = self.project(x).unflatten(-1, (8, 16)).transpose(1, 2)
            query, *new = heads.split([4, 2, 2], 1)
            cache = [torch.cat(pair, 2) for pair in zip((keys, values), new, strict=True)]
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(query, *cache, enable_gqa=True), *cache

    decoder, past = Decoder().eval(), {2: torch.export.Dim("past", max=40)}
    examples = torch.randn(1, 3, 64), torch.randn(1, 2, 5, 16), torch.randn(1, 2, 5, 16)
    shapes = {1: torch.export.Dim("tokens", max=8)}, past, past
    program = torch.export.export(decoder, examples, dynamic_shapes=shapes)
    dims = {"x.1": (1, 8), "keys.2": (0, 40)}
    result = built(program, tmp_path, dims=dims, cache_in_place=True, budget=None, threads=2)
    assert (result.winner, result.problems) == ("tuned", {})
    assert [op.count for op in result.ops if op.applied and "attention" in op.name] == [2]
    session, cache = result.load().session(), [torch.zeros(1, 2, 0, 16)] * 2
    with torch.no_grad():
        for tokens in (8, 1, 1, 7, 8, 8, 6, 1, 8):
            x = torch.randn(1, tokens, 64)
            expected, *cache = decoder(x, *cache)
            assert_close(session.run({"x": x.numpy()})["output0"], [expected])
    assert session.length == 48
