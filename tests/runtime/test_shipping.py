"""What tune-model puts in a folder: its outputs, its size, its bytes, and builds for a fleet."""

import json
import platform
import re
import shutil
import subprocess

import numpy as np
import pytest
from model_support import assert_close, build_and_run, built, node, onnx_model, reals
from support import BIN, ROOT, cli

import profiler
from profiler import ProfilerError, TensorInfo
from profiler.runtime.cpu_features import InstructionSet, this_cpu
from profiler.runtime.folder import read_folder
from profiler.runtime.placement import best_build
from profiler.runtime.replacing import replace_files

TABLE, WEIGHTS, IDS = reals(8192, 64), reals(64, 32), np.array([5, 8191, 0])
STATES = TABLE[IDS] @ WEIGHTS
OPTIONS = {"dims": {"tokens": (1, 16)}, "outputs": ["pooled", "states"]}
FLOAT = np.dtype(np.float32)
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs x86-64 code")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    nodes = [
        node("Gather", "table ids", "embedded"),
        node("MatMul", "embedded weights", "states"),
        node("ReduceMax", "states", "pooled", axes=[0], keepdims=0),
    ]
    path, inputs = tmp_path_factory.mktemp("source") / "m.onnx", {"ids": (np.int64, ["tokens"])}
    weights = {"table": TABLE, "weights": WEIGHTS}
    return onnx_model(path, nodes, inputs, weights, outputs=["embedded", "states", "pooled"])


@pytest.fixture(scope="module")
def folder(source):
    return built(source, source.parent, **OPTIONS).output_dir


def test_the_chosen_outputs_come_by_name_with_their_shapes(folder):
    model = profiler.load(folder)
    expected = [TensorInfo("pooled", (32,), FLOAT), TensorInfo("states", ("tokens", 32), FLOAT)]
    assert model.outputs == expected
    outputs = model.run({"ids": IDS})
    assert_close([outputs["pooled"], outputs["states"]], [STATES.max(0), STATES])


def test_a_dropped_output_need_not_be_importable_and_an_unknown_one_is_refused(tmp_path):
    nodes = [node("Neg", "x"), node("Odd", "x", "odd", domain="example")]
    onnx_model(tmp_path / "m.onnx", nodes, {"x": reals(2)}, outputs=["odd", "y"])
    command = ("tune-model", "m.onnx", "--budget=0", "--device=cpu")
    assert "Choose from: odd, y" in cli(tmp_path, *command, "--outputs=y,z", status=2).stderr
    cli(tmp_path, *command, "--outputs=y")
    assert profiler.load(tmp_path / "tuned_model").run({"x": [1, 2]})["y"].tolist() == [-1, -2]


def test_results_of_mlir_are_chosen_by_place(tmp_path):
    (tmp_path / "m.mlir").write_text("""
      func.func @main(%x: tensor<2xi32>, %y: tensor<f32>) -> (tensor<2xi32>, tensor<f32>) {
        return %x, %y : tensor<2xi32>, tensor<f32>
      }""")
    model = built(tmp_path / "m.mlir", tmp_path, outputs="output1").load()
    assert model.run({"arg0": [1, 2], "arg1": 3}) == {"output1": 3}


@pytest.mark.slow
def test_torch_s_outputs_have_their_keys_as_names(tmp_path):
    import torch

    class Heads(torch.nn.Module):
        def forward(self, x):
            return {"twice": 2 * x, "none": None, "pair": (x + 1, x - 1)}

    model = built(Heads(), tmp_path, torch.ones(1), outputs=["pair.1", "twice"]).load()
    assert model.run({"x": [5]}) == {"pair.1": 4, "twice": 10}


def test_the_mlir_is_no_larger_than_the_module(folder):
    sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
    assert sum(sizes.values()) < 2.1 * TABLE.nbytes


@pytest.mark.slow
def test_the_mlir_builds_again(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert_close(build_and_run(copy, IDS), [STATES.max(0), STATES])


def test_the_same_inputs_give_the_same_bytes(source, folder, tmp_path):
    moved = shutil.copy(source, tmp_path)
    again = built(moved, tmp_path, **OPTIONS).output_dir
    for path in folder.iterdir():
        assert path.read_bytes() == (again / path.name).read_bytes(), path.name


@pytest.fixture(scope="module")
def fleet(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    return built(source, folder, **OPTIONS, cpu_arch="neoverse-n1, x86-64-v2,avx2").output_dir


@on_x86
@pytest.mark.parametrize(("hidden", "arch"), [(set(), "avx2"), ({"fma"}, "x86-64-v2")])
@pytest.mark.slow
def test_a_fleet_s_folder_gives_each_cpu_its_best_build(fleet, monkeypatch, hidden, arch):
    cpu = InstructionSet("x86_64", this_cpu().features - hidden)
    monkeypatch.setattr("profiler.runtime.placement.this_cpu", lambda: cpu)
    build = best_build(read_folder(fleet))
    assert (build.target.arch, build.read_only_inputs) == (arch, {"main": [0]})
    assert_close(profiler.load(fleet).run({"ids": IDS})["states"], [STATES])


@on_x86
@pytest.mark.slow
def test_the_manual_s_commands_run_a_module_without_python(folder, fleet, tmp_path):
    page = (ROOT / "docs/deploying.md").read_text().replace("\\\n", "")
    commands = re.findall(r"(?m)^iree-run-module .*", page)
    np.save(tmp_path / "ids.npy", IDS)
    (tmp_path / "out").symlink_to(folder)
    (tmp_path / "fleet").symlink_to(fleet)
    assert len(commands) == 2
    for command in commands:
        tool, *flags = command.split()
        subprocess.run([BIN / tool, *flags], cwd=tmp_path, check=True)
        assert_close(np.load(tmp_path / "states.npy"), [STATES])
        (tmp_path / "states.npy").unlink()


@pytest.mark.slow
def test_a_cpu_that_runs_none_of_them_is_told_what_it_lacks(fleet, monkeypatch):
    cpu = InstructionSet("x86_64", frozenset())
    monkeypatch.setattr("profiler.runtime.placement.this_cpu", lambda: cpu)
    with pytest.raises(ProfilerError, match=r"aarch64 for the neoverse-n1 build; and .*popcnt"):
        profiler.load(fleet)


@pytest.mark.slow
def test_a_fleet_holds_its_weights_once_and_leaves_nothing_behind(fleet, folder, tmp_path):
    assert sum(path.stat().st_size for path in fleet.iterdir()) < 1.5 * TABLE.nbytes
    copy = shutil.copytree(fleet, tmp_path / "copy")
    files = {path.name: path for path in folder.iterdir()}
    replace_files(copy, files)
    assert {path.name for path in copy.iterdir()} == set(files)


@on_x86
@pytest.mark.slow
def test_a_fleet_s_builds_are_checked_where_they_run(source, tmp_path):
    flags = ["--cpu-arch=neon,x86-64-v2", "--dim=tokens=3", "--outputs=pooled", "--budget=3"]
    result = json.loads(cli(tmp_path, "tune-model", source, *flags, "--json").stdout)
    assert (result["target"]["arch"], result["reference"]) == ("x86-64-v2", "ONNX Runtime")
    assert "the neon build was not run, so it is neither verified nor timed" in result["notes"]
    assert_close(profiler.load(tmp_path / "tuned_model")(IDS), [STATES.max(0)])
