"""Language models in the forms that people export them in."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from model_support import assert_close, built, kinds_in, node, onnx_model, reals, source_outputs
from onnx import helper

from benchmarks.random_decoder import Llama
from profiler import ProfilerError
from profiler.models.model import chosen_outputs
from profiler.models.signature import Sizes, checked_points
from profiler.models.sources import Source
from profiler.workflows.models import parse_state

TINY = Llama(2, 64, 96, heads=4, key_heads=2, vocabulary=50, positions=24, is_int4=False)
DIMS = {"batch_size": 1, "sequence_length": (1, 8), "past_sequence_length": (0, 23)}
IDS = np.random.default_rng(0).integers(0, 50, (1, 24))


def test_a_stock_export_s_sizes_follow_from_three_ranges(tmp_path):
    with Source(TINY.save(tmp_path / "model.onnx")) as source:
        with pytest.raises(ProfilerError) as refusal:
            source.model(tmp_path, Sizes(command="run"))
        flags = "batch_size=1 --dim sequence_length=1..512 --dim past_sequence_length=0..2047"
        assert str(refusal.value).endswith(f"run --dim {flags}")
        inputs = source.model(tmp_path, Sizes(DIMS)).inputs
    shapes = [[each.sizes(point) for each in inputs[:3]] for point in checked_points(inputs, [])]
    # No call is checked past the end of the table of positions.
    assert shapes[-2:] == [[(1, 1), (1, 24), (1, 2, 23, 16)], [(1, 8), (1, 24), (1, 2, 16, 16)]]


def test_outputs_are_chosen_by_a_prefix_and_state_by_pairs():
    assert chosen_outputs(["a", "b.0", "c", "b.1"], ["c", "b*"]) == {"c": 2, "b.0": 1, "b.1": 3}
    assert parse_state(["h=next", "c=a=b"]) == {"h": "next", "c": "a=b"}
    with pytest.raises(ProfilerError, match="'h' is not INPUT=OUTPUT"):
        parse_state(["h"])


def test_named_state_is_stored_with_the_build(tmp_path):
    nodes = [node("Add", "x memory", "sum"), node("Concat", "seen sum", "all", axis=0)]
    inputs = {"x": reals(1, 2), "memory": reals(1, 2), "seen": (np.float32, ["n", 2])}
    path = onnx_model(
        tmp_path / "m.onnx", [*nodes, node("Neg", "all")], inputs, (), ["y", "sum", "all"]
    )
    with pytest.raises(ProfilerError, match="unknown output 'total'"):
        built(path, tmp_path, dims={"n": (0, 4)}, state={"memory": "total"})
    result = built(path, tmp_path, dims={"n": (0, 4)}, state={"memory": "sum", "seen": "all"})
    session = result.load().session()
    outputs = [session.run({"x": [[1, 2]]}) for _ in range(3)][-1]
    assert {name: array.tolist() for name, array in outputs.items()} == {
        "y": [[-1, -2], [-2, -4], [-3, -6]]
    }
    assert session._in_place.pairs == {"seen": "all"}


@pytest.mark.slow
def test_a_session_of_genai_s_export_gives_onnx_runtime_s_logits(tmp_path):
    path = TINY.save(tmp_path / "model.onnx")
    result = built(path, tmp_path, dims=DIMS, budget=None, last_logits=True)
    assert (result.winner, result.problems) == ("tuned", {})
    assert any(op.name.startswith("matmul_1x50x64") for op in result.ops)
    model = result.load()
    empty = {each.name: reals(1, 2, 0, 16) for each in model.inputs[2:]}
    expected = source_outputs(path, input_ids=IDS, attention_mask=np.ones_like(IDS), **empty)[0]
    session = model.session()
    for start, stop in ((0, 8), (8, 9), (9, 17), (5, 6), (6, 14), (14, 20), (20, 21)):
        session.rewind(start)
        logits = session.run({"input_ids": IDS[:, start:stop]})["logits"]
        assert_close(logits, [expected[:, stop - 1 : stop]])
    for feed, cause in (
        ({"input_ids": IDS[:, :4]}, "cache is full: it holds 21 positions, and 4 more"),
        ({"input_ids": [[50]]}, "an index outside its table"),
        ({"input_ids": [[1]], "attention_mask": [[1]]}, "past_sequence_length"),
        ({"input_ids": [[1]], "attention_mask": [[0] * 3 + [1] * 19]}, "sequence lengths"),
    ):
        with pytest.raises(ProfilerError, match=cause):
            session.run(feed)
    assert_close(session.run({"input_ids": IDS[:, 21:]})["logits"], [expected[:, -1:]])


@pytest.mark.slow
def test_a_narrow_precision_halves_a_session_s_cache(tmp_path):
    path = replace(TINY, layers=1, is_int4=True).save(tmp_path / "model.onnx")
    result = built(path, tmp_path, dims=DIMS, budget=None, precision="bf16")
    assert (result.winner, result.problems) == ("tuned", {})
    model, ids = result.load(), IDS[:, :8]
    empty = {each.name: reals(1, 2, 0, 16) for each in model.inputs[2:]}
    expected = source_outputs(path, input_ids=ids, attention_mask=np.ones_like(ids), **empty)[0]
    session = model.session()
    logits = [session.run({"input_ids": part})["logits"] for part in np.split(ids, [6, 7], 1)]
    assert_close(np.concatenate(logits, 1), [expected], 0.02)
    assert {each.dtype.name for each in session._in_place._storage.arrays.values()} == {"float16"}


@pytest.mark.slow
def test_a_cache_as_long_as_any_mask_keeps_its_length(tmp_path):
    path = replace(TINY, layers=1).save(tmp_path / "model.onnx")
    dims = DIMS | {"past_sequence_length": 12, "total_sequence_length": (1, 12)}
    model = built(path, tmp_path, dims=dims).load()
    feed = {each.name: reals(1, 2, 12, 16) for each in model.inputs[2:]}
    feed |= {"input_ids": IDS[:, :1], "attention_mask": np.ones((1, 7), np.int64)}
    assert_close(list(model.run(feed).values()), source_outputs(path, **feed))


@pytest.mark.slow
def test_tied_embeddings_are_stored_once(tmp_path):
    """There is a table of f32, one that is exact in f16, and one of nibbles with its scales."""
    rows, blocks = 1500, {"domain": "com.microsoft", "block_size": 32}
    weights = {"wide": reals(rows, 128), "half": reals(rows, 128).astype(np.float16).astype("f4")}
    weights["nibbles"] = np.random.default_rng(0).integers(0, 256, (rows, 4, 16), np.uint8)
    weights |= {"scales": reals(rows, 4), "by_row": [rows, 64]}
    nodes = [
        *(node("Gather", f"{name} ids", f"{name}_rows") for name in ("wide", "half")),
        *(node("Gemm", f"x {name}", f"{name}_head", transB=1) for name in ("wide", "half")),
        node("Reshape", "nibbles by_row", "bytes"),
        node("GatherBlockQuantized", "bytes ids scales", "int4_rows", **blocks),
        node("MatMulNBits", "x nibbles scales", "int4_head", K=128, N=rows, **blocks),
    ]
    feed = {"ids": np.array([0, 1, 63, 64, 700, rows - 1]), "x": reals(1, 128)}
    outputs = [f"{name}_{use}" for name in ("wide", "half", "int4") for use in ("rows", "head")]
    path = onnx_model(tmp_path / "m.onnx", nodes, feed, weights, outputs)
    assert_close(built(path, tmp_path).load()(**feed), source_outputs(path, **feed))
    once = rows * 128 * (4 + 2 + 0.5)
    assert once < (tmp_path / "out/tuned_model.mlir").stat().st_size < once + 90_000 + 64_000


def traced_branch(has_past):
    """Both branches use the same names, and compute their shapes as TorchScript writes them."""
    start = [node("Shape", "past_key_values.0.key", "past"), node("Gather", "past one", "start")]
    nodes = [
        *(start if has_past else [node("Identity", "zero", "start")]),
        node("Shape", "input_ids", "shape"),
        node("Gather", "shape one", "count"),
        node("Add", "start count", "end"),
        node("Slice", "places start end zero", "placed"),
        node("Gather", "words input_ids", "embedded"),
        node("Add", "embedded placed", "x"),
        node("Concat", "two count rest", "by_head", axis=0),
        node("Reshape", "x split", "heads"),
        node("Transpose", "heads", "moved", perm=[0, 2, 1, 3]),
        node("Reshape", "moved by_head", "q"),
        node("Concat", "past_key_values.0.key q", "k", axis=1)
        if has_past
        else node("Identity", "q", "k"),
        node("Transpose", "k", "kt", perm=[0, 2, 1]),
        node("MatMul", "q kt", "scores"),
        node("Softmax", "scores", "weights", axis=2),
        node("MatMul", "weights k", "mixed"),
        node("Transpose", "mixed", "back", perm=[1, 0, 2]),
        node("Reshape", "back joined", "hidden"),
        node("MatMul", "hidden head", "out"),
    ]
    results = [helper.make_tensor_value_info(name, 1, None) for name in ("out", "k")]
    return helper.make_graph(nodes, "branch", [], results)


@pytest.mark.slow
def test_a_decoder_that_is_merged_under_one_if(tmp_path):
    branches = {"then_branch": traced_branch(True), "else_branch": traced_branch(False)}
    nodes = [node("If", "use_cache_branch", "logits present.0.key", **branches)]
    inputs = {"input_ids": (np.int64, [1, "new"]), "use_cache_branch": (bool, [1])}
    inputs["past_key_values.0.key"] = np.float32, [2, "past", 16]
    weights = {"words": reals(50, 32), "places": reals(12, 32), "head": reals(32, 50)}
    weights |= {"zero": [0], "one": [1], "two": [2], "rest": [-1]}
    weights |= {"split": [1, -1, 2, 16], "joined": [1, -1, 32]}
    path = onnx_model(tmp_path / "m.onnx", nodes, inputs, weights, ["logits", "present.0.key"], 11)
    result = built(path, tmp_path, dims={"new": (1, 4), "past": (0, 11)}, budget=None)
    assert (result.winner, result.problems) == ("tuned", {})
    assert "attention" in kinds_in(result)
    assert any("negated" in label for label in result.checks.samples)
    session, cache = result.load().session(), reals(2, 0, 16)
    for start, stop in ((0, 4), (4, 5), (5, 9), (9, 11)):
        feed = {"input_ids": IDS[:, start:stop]}
        given = {"use_cache_branch": np.array([start > 0]), "past_key_values.0.key": cache}
        logits, cache = source_outputs(path, **feed, **given)
        assert_close(session.run(feed)["logits"], [logits])
    with pytest.raises(ProfilerError, match="an index outside its table of 12"):
        session.run({"input_ids": IDS[:, :2]})
    assert session._in_place.length == 11


class StaticCache(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(50, 16), torch.nn.Linear(16, 50)
        self.register_buffer("cache", torch.zeros(1, 1, 12, 16))

    def forward(self, input_ids, cache_position, total):
        x = self.embed(input_ids)[:, None]
        self.cache.index_copy_(2, cache_position, x)
        total += x.sum((0, 1, 2))
        is_seen = torch.arange(12) <= cache_position[:, None]
        mixed = torch.nn.functional.scaled_dot_product_attention(x, self.cache, self.cache, is_seen)
        return self.head(mixed[:, 0] + total)


@pytest.mark.slow
@pytest.mark.parametrize("is_functional", [False, True])
def test_what_a_torch_program_updates_is_a_session_s_state(tmp_path, is_functional):
    model, new, ids = (
        StaticCache().requires_grad_(False),
        torch.export.Dim("new", max=4),
        torch.tensor(IDS),
    )
    examples = ids[:, :3].clone(), torch.arange(3), torch.zeros(16)
    program = torch.export.export(model, examples, dynamic_shapes=({1: new}, {0: new}, None))
    program = program.run_decompositions({}) if is_functional else program
    result = built(program, tmp_path, dims={"input_ids.1": (1, 4)}, last_logits=not is_functional)
    session = result.load().session()
    assert [each.name for each in session.inputs] == ["input_ids", "cache_position"]
    for _ in range(2):
        total = torch.zeros(16)
        for start, stop in ((0, 4), (4, 5), (5, 9)):
            expected = model(ids[:, start:stop], torch.arange(start, stop), total)
            logits = session.run({"input_ids": IDS[:, start:stop]})["output0"]
            assert_close(logits, [expected if is_functional else expected[:, -1:]])
        with pytest.raises(ProfilerError, match="an index outside its table of 12"):
            session.run({"input_ids": IDS[:, :4]})
        with pytest.raises(ProfilerError, match="an index outside its table of 50"):
            session.run({"input_ids": [[999]], "cache_position": [3]})
        assert session.length == 9
        expected = model(ids[:, :1], torch.tensor([9]), total)
        assert_close(session.run({"input_ids": IDS[:, :1]})["output0"], [expected])
        session.reset()
