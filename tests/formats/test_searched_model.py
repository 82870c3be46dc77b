"""What a search by the release c8d9441 left: its store and its folder. They are never regenerated.

The command was `tune-model product.onnx --dim rows=1..4 --cpu-arch=x86-64-v2 --budget=25`, and the
model is relu(x @ WEIGHTS). The MLIR and its flags are left out, since nothing reads them.
"""

import json
import platform
import shutil
from pathlib import Path

import numpy as np
import pytest
from model_support import node, onnx_model
from support import cli

import profiler
from profiler.results.store import Store

WEIGHTS = (np.arange(64 * 24).reshape(64, 24) % 7 - 3).astype(np.float32)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).parent / "version_1/searched_model", tmp_path / "copy")


@pytest.fixture
def winner(folder):
    (entry,) = json.loads((folder / "out/tuned.json").read_text())["entries"]
    return entry


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it holds x86-64 code")
@pytest.mark.parametrize("threads", [None, 2])
def test_the_folder_runs(folder, threads):
    model, x = profiler.load(folder / "out", threads=threads), WEIGHTS.T[:3]
    np.testing.assert_array_equal(model(x=x), np.maximum(x @ WEIGHTS, 0), strict=True)


def test_the_store_has_the_winner_and_the_model(folder, winner):
    (exported,) = json.loads(cli(folder, "export").stdout)["entries"]
    for key in ("operation", "config", "mlir", "compile_flags"):
        assert exported[key] == winner[key]
    with Store(folder / "generated/results.sqlite") as store:
        (model,) = store.workloads(store.settings()[0].key)
    assert (model.name, model.notes["winner"]) == ("product.onnx", "tuned")


def test_the_tuned_json_still_applies_to_its_model(folder, winner):
    nodes = [node("MatMul", "x w", "p"), node("Relu", "p")]
    path = onnx_model(folder / "m.onnx", nodes, {"x": (np.float32, ["rows", 64])}, {"w": WEIGHTS})
    (op,) = profiler.annotate(path, folder / "out/tuned.json", dims={"rows": (1, 4)}).ops
    assert (op.name, op.applied) == (winner["operation"], True)
    assert op.config.to_dict() == winner["config"]
