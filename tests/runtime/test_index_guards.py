"""An index outside its table is refused by the module itself, with its node's name."""

import subprocess

import numpy as np
import pytest
from model_support import built, node, onnx_model, reals, source_outputs
from onnx import ValueInfoProto, helper
from runtime_support import aligned
from support import BIN

import profiler
from profiler import ProfilerError

GOOD = {
    "x": reals(3, 5),
    "ids": np.array([[0, 49], [-50, -1]]),
    "narrow": np.array([2, -3], np.int32),
    "columns": np.array([[4], [-5], [0]]),
    "points": np.array([[2, 4], [-3, -1]]),
    "places": np.array([[0, -1, 2, 1, 0]]),
    "cells": np.array([[0, 4], [-1, -5]]),
    "branch": np.array(1),
    "taken": np.array(True),
}
# Each has an input, the place of a bad index in it, those indices, and what the error says.
BAD = [
    ("ids", (1, 1), [50, -51, 10**7, 2**32, 2**63 - 1, -(2**63)], r"'ids; \"é\"' \(Gather\).* 50"),
    ("narrow", 0, [3, -4, 2**31 - 1], r"'narrow' \(Gather\)"),
    ("columns", (2, 0), [5, -6], r"'columns' \(GatherElements\)"),
    ("points", (0, 0), [3, -4], r"'points' \(GatherND\)"),
    ("points", (1, 1), [5, -6], r"'points' \(GatherND\)"),
    ("places", (0, 4), [3, -4, 2**32], r"'places' \(ScatterElements\)"),
    ("cells", (0, 1), [5, -6, 2**32], r"'cells' \(ScatterND\)"),
    ("branch", (), [5], r"'branch' \(Gather\)"),
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    def branch(only):
        return helper.make_graph([only], "branch", [], [ValueInfoProto(name=only.output[0])])

    nodes = [
        node("Gather", "table ids", "a", name='ids; "é"'),
        node("Gather", "x narrow", "b", name="narrow"),
        node("Expand", "columns pair", "wide"),
        node("GatherElements", "x wide", "c", axis=-1, name="columns"),
        node("GatherND", "x points", "d", name="points"),
        node("ScatterElements", "x places row", "e", name="places"),
        node("ScatterND", "x cells two", "f", name="cells"),
        node("Gather", "x one", "g", name="second row"),
        node(
            "If",
            "taken",
            "h",
            then_branch=branch(node("Gather", "five branch", "picked", name="branch")),
            else_branch=branch(node("ReduceMax", "five", "most", keepdims=0)),
        ),
    ]
    weights = {"table": reals(50, 32), "row": reals(1, 5), "two": reals(2), "five": reals(5)}
    weights |= {"one": np.int64(1), "pair": np.array([1, 2])}
    inputs = GOOD | {"x": (np.float32, ["rows", 5]), "ids": (np.int64, ["batch", "length"])}
    path = tmp_path_factory.mktemp("lookups") / "model.onnx"
    return onnx_model(path, nodes, inputs, weights, outputs="abcdefgh")


@pytest.fixture(scope="module")
def folder(source):
    dims = {"rows": (0, 8), "batch": (1, 4), "length": (1, 64)}
    return built(source, source.parent, dims=dims, flags=["--iree-opt-level=O1"]).output_dir


def with_index(feed, name, place, index):
    changed = feed[name].copy()
    changed[place] = index
    return feed | {name: changed}


@pytest.mark.parametrize("threads", [1, 2])
def test_each_bad_index_names_its_node_and_the_model_works_afterwards(source, folder, threads):
    model, expected = profiler.load(folder, threads=threads), source_outputs(source, **GOOD)
    for name, place, indices, message in BAD:
        for index in indices:
            with pytest.raises(ProfilerError, match=f"its node {message}"):
                model.run(with_index(GOOD, name, place, index))
            for own, wanted in zip(model(**GOOD), expected, strict=True):
                np.testing.assert_array_equal(own, wanted)
    model.run(GOOD | {"branch": np.array(5), "taken": np.array(False)})


def test_a_scatter_leaves_its_input_as_it_was(folder):
    feed = {name: aligned(array) for name, array in GOOD.items()}
    profiler.load(folder).run(feed)
    np.testing.assert_equal(feed, GOOD)


@pytest.mark.parametrize(("rows", "message"), [(0, "'narrow'"), (2, "'columns'.* along axis 0")])
def test_a_table_that_is_too_short_is_refused(folder, rows, message):
    with pytest.raises(ProfilerError, match=message):
        profiler.load(folder).run(GOOD | {"x": reals(rows, 5)})


def test_a_size_of_one_that_only_iree_infers_still_broadcasts(tmp_path):
    """BERT's positions are a slice, whose first size ONNX's inference does not find."""
    nodes = [
        node("Shape", "x", "length", start=1, end=2),
        node("Slice", "positions zero length one", "used"),
        node("Gather", "table used", "embedded"),
        node("Add", "x embedded"),
    ]
    weights = {"positions": np.arange(8)[None], "table": reals(8, 4), "zero": [0], "one": [1]}
    inputs, x = {"x": (np.float32, ["batch", "length", 4])}, reals(3, 5, 4)
    path = onnx_model(tmp_path / "m.onnx", nodes, inputs, weights)
    model = built(path, tmp_path, dims={"batch": (1, 4), "length": (1, 8)}).load()
    np.testing.assert_array_equal(model(x), x + weights["table"][:5])


def test_iree_s_own_tool_gets_the_error_too(folder, tmp_path):
    def run(feed):
        for name, array in feed.items():
            np.save(tmp_path / name, array)
        command = [BIN / "iree-run-module", f"--module={folder}/model.vmfb", "--function=main"]
        command += ["--device=local-sync", *(f"--input=@{tmp_path}/{name}.npy" for name in feed)]
        return subprocess.run(command, capture_output=True, text=True)

    assert run(GOOD).returncode == 0
    refused = run(with_index(GOOD, "points", (0, 1), 7))
    assert refused.returncode > 0
    assert "its node 'points' (GatherND) was given an index outside its table" in refused.stderr


@pytest.mark.slow
def test_torch_compile_refuses_what_eager_does(tmp_path, monkeypatch):
    import torch

    table, x = torch.nn.Embedding(50, 8), torch.randn(4, 6)

    def lookups(x, ids, rows, columns, picked, put, spread):
        return (
            table(ids),
            x[rows[:, None], columns],
            x.index_select(1, picked) + x.gather(1, picked.expand(4, 2)),
            x.index_put((put,), x[0] * 2),
            x.scatter_add(0, spread[None], x[:1, :2]),
        )

    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    fast = torch.compile(lookups, backend="dispatch_profiler", fullgraph=True)
    good = [torch.tensor(each) for each in ([0, 49], [3, -4], [5, -6], [0, 5], [-1, 0], [3, 0])]
    bad = [(50, -1, 10**7), (4, -5), (6, -7), (6, -1), (4, -5, 2**32), (4, -1)]
    kinds = ["embedding", "index", "index", "index_select", "index_put", "scatter_add"]
    with torch.no_grad():
        for place, (indices, kind) in enumerate(zip(bad, kinds, strict=True)):
            for index in indices:
                given = [*good[:place], torch.tensor([index, 0]), *good[place + 1 :]]
                with pytest.raises((IndexError, RuntimeError)):
                    lookups(x, *given)
                with pytest.raises(ProfilerError, match=f"its node '{kind}.*outside its table"):
                    fast(x, *given)
                torch.testing.assert_close(fast(x, *good), lookups(x, *good))
