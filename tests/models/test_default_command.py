"""`tune-model` with no budget: what it builds, checks, races, prints and records."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import torch
from model_support import (
    assert_close,
    built,
    node,
    onnx_model,
    reals,
    source_outputs,
    two_products,
)
from support import cli

import profiler
from profiler import ProfilerError
from profiler.measure.statistics import Speedup
from profiler.models.measuring import search, stock
from profiler.models.measuring.contest import Contest

NAME = "matmul_1..40x48x64_f32t_f32t_f32t_const_relu"
FLAGS = ["--device=cpu", "--dim=rows=1..40"]


def dense(path):
    nodes = [node("MatMul", "x weights", "p"), node("Relu", "p"), node("Neg", "x", "z")]
    inputs = {"x": (np.float32, ["rows", 64])}
    return onnx_model(path, nodes, inputs, {"weights": reals(64, 48)}, "yz")


def configs_in(folder):
    entries = json.loads((folder / "tuned.json").read_text())["entries"]
    return {entry["operation"]: entry["config"] for entry in entries}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("default")
    return folder, cli(folder, "tune-model", dense(folder / "model.onnx"), *FLAGS)


@pytest.mark.slow
def test_the_verdict_comes_first_on_one_screen(first_run):
    lines = (first_run[1].stdout + first_run[1].stderr).splitlines()
    assert len(lines) <= 25
    assert max(map(len, lines)) <= 80
    assert "ONNX Runtime on 1 thread" in lines[0]
    text = " ".join(" ".join(lines).split())
    for part in ("rows=3 ", "ONNX Runtime(ms)", "1 replaced op", NAME, "no kernel of ours"):
        assert part in text
    assert lines[-1].split()[1:] == ["dispatch-profiler", "profile-model", "tuned_model"]


@pytest.mark.slow
def test_the_folder_records_its_source_and_its_checks(first_run):
    folder = first_run[0]
    record = json.loads((folder / "tuned_model/model.json").read_text())
    digest = hashlib.sha256((folder / "model.onnx").read_bytes()).hexdigest()
    assert (record["source"]["name"], record["source"]["sha256"]) == ("model.onnx", digest)
    version = record["versions"]["dispatch-profiler"]
    assert cli(folder, "--version").stdout == f"dispatch-profiler {version}\n"
    checked = record["checked"]
    assert (checked["reference"], checked["replacements"]) == ("ONNX Runtime", 1)
    assert checked["error"] < 1e-5
    assert {"the sample inputs at rows=1", "the sample inputs at rows=40"} < set(checked["samples"])


@pytest.mark.slow
def test_a_plan_is_reused_for_new_weights_and_outlives_a_rebuild(first_run, tmp_path):
    out = shutil.copytree(first_run[0] / "tuned_model", tmp_path / "tuned_model")
    document = json.loads((out / "tuned.json").read_text())
    # The cost model would never choose this config.
    chosen = document["entries"][0]["config"]
    chosen["mr"] = 3 if chosen["mr"] != 3 else 2
    (out / "tuned.json").write_text(json.dumps(document))
    path, x = dense(tmp_path / "retrained.onnx"), reals(7, 64)
    command = ["tune-model", path, *FLAGS, "--json"]
    result = json.loads(cli(tmp_path, *command, "--tuned=tuned_model/tuned.json").stdout)
    assert [(op["config"], op["applied"]) for op in result["ops"]] == [(chosen, True)]
    assert (result["reference"], list(result["builds_ms"])) == ("ONNX Runtime", ["tuned"])
    assert_close(profiler.load(out)(x), source_outputs(path, x=x))
    cli(tmp_path, *command, "--budget=0")
    assert configs_in(out) == {NAME: chosen}
    assert json.loads((out / "model.json").read_text())["checked"] is None
    for flags, cause in (
        (["--tuned=tuned_model/tuned.json", "--budget=9"], "with no search"),
        (["--tuned=absent.json"], "absent.json"),
        (["--tuned=tuned_model/model.json"], "entries"),
    ):
        assert cause in cli(tmp_path, *command, *flags, status=2).stderr


@pytest.mark.slow
def test_stock_modes_are_built_when_their_figures_are_read(tmp_path):
    path = dense(tmp_path / "model.onnx")
    result = built(path, tmp_path, dims={"rows": 32}, budget=None)
    modules = tmp_path / "generated" / "cache"
    before = set(modules.rglob("*.vmfb"))
    assert "ONNX Runtime" in repr(result)
    assert result.speedup_vs_baseline.ratio == pytest.approx(result.timings[0].speedup.ratio)
    assert set(modules.rglob("*.vmfb")) == before
    original = path.read_bytes()
    dense(path)
    with pytest.raises(ProfilerError, match="has changed since it was built"):
        _ = result.best_stock
    path.write_bytes(original)
    assert result.speedup_vs_default.ratio > 0
    assert {"tuned", "default", result.best_stock} <= set(result.builds_ms)
    assert set(modules.rglob("*.vmfb")) > before


@pytest.mark.slow
def test_a_module_races_pytorch_and_mlir_races_the_default(tmp_path):
    result = built(torch.nn.Linear(64, 32), tmp_path, torch.randn(8, 64), budget=None)
    assert (result.baseline, result.reference, result.notes) == ("PyTorch", "PyTorch", ())
    assert result.timings[0].baseline_ms > 0
    (tmp_path / "model.mlir").write_text(two_products())
    result = built(tmp_path / "model.mlir", tmp_path, budget=None)
    assert set(result.builds_ms) == {"tuned", "default"}
    assert result.baseline == ("IREE's default" if result.winner == "tuned" else "")


@pytest.mark.slow
def test_a_budget_adds_a_search_whose_winners_are_kept_without_the_store(tmp_path, monkeypatch):
    monkeypatch.setattr(
        search, "search_within_budget", lambda *_: ()
    )  # The first guesses are enough.
    monkeypatch.setattr(stock, "_wants_other_modes", lambda *_: False)
    # Noise could make the winners slower in the model, and then they are dropped.
    monkeypatch.setattr(Contest, "speedup_of", lambda *_: Speedup(1, 1, 1))
    path, sizes = dense(tmp_path / "model.onnx"), {"rows": 32}
    result = built(path, tmp_path, dims=sizes, budget=3600)
    assert result.ops[0].default_ms > 0
    searched = (tmp_path / "out/tuned.json").read_text()
    (entry,) = json.loads(searched)["entries"]
    assert not entry.get("is_share_of_model")  # It was timed on its own.
    shutil.rmtree(tmp_path / "generated")
    assert built(path, tmp_path, dims=sizes).ops[0].config == result.ops[0].config
    assert json.loads((tmp_path / "out/tuned.json").read_text()) == json.loads(searched)


def test_without_winograd_a_nan_reaches_only_its_own_windows(tmp_path):
    x = reals(1, 64, 24, 24)
    nodes, weights = [node("Conv", "x w", pads=[1] * 4)], {"w": reals(64, 64, 3, 3)}
    path = onnx_model(tmp_path / "model.onnx", nodes, {"x": x}, weights)
    x[0, 0, 9, 9] = np.nan
    result = built(path, tmp_path, winograd=False)
    assert result.ops[0].applied
    assert np.isnan(result.load()(x)[0, 0]).sum() == 9


@pytest.mark.slow
def test_show_takes_each_name_of_a_profile_and_gives_that_kernel(first_run):
    folder = first_run[0]
    for model in (["tuned_model"], ["model.onnx", "--dim=rows=8", "--device=cpu"]):
        rows = json.loads(cli(folder, "profile-model", *model, "--json").stdout)["dispatches"][:-1]
        assert {bool(row["operation"]) for row in rows} == {True, False}
        for row in rows:
            shown = json.loads(
                cli(folder, "show", row["operation"] or row["name"], "--json").stdout
            )
            assert shown["name"] == row["name"]
            assert f"{row['name']}:" in shown["assembly"]
            assert bool(shown["knobs"]) == bool(row["config"])
    assert "## Inner loop" in cli(folder, "show", "matmul*relu").stdout
    np.savez(folder / "in.npz", x=reals(8, 64))
    asked = ["profile-model", "tuned_model/model.vmfb", "--inputs=in.npz", "--device=cpu", "--json"]
    name = json.loads(cli(folder, *asked).stdout)["dispatches"][0]["name"]
    assert "holds no MLIR" in cli(folder, "show", name, status=2).stderr
