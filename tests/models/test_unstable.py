"""Models whose outputs jump with the last bits of a value are checked on both sides of it."""

import json

import numpy as np
import pytest
import torch
from model_support import built, node, onnx_model, reals

from profiler import ProfilerError
from profiler.models.dataflow import Dataflow, Step, stabilizing_cuts
from profiler.models.samples import nudged

# Each runtime adds up so many terms in its own order.
X, FIRST, LAST = reals(16, 700), reals(700, 64) / 4, reals(64, 32)


def chaotic(path):
    """The angles are so large that their last bits decide their sines."""
    nodes = [
        node("Tanh", "x", "bent"),
        node("MatMul", "bent first", "sums"),
        node("CumSum", "sums axis", "turns"),
        node("Mul", "turns scale", "angles"),
        node("Sin", "angles", "waves"),
        node("MatMul", "waves last", "mixed"),
        node("Softsign", "mixed"),
    ]
    weights = {"first": FIRST, "last": LAST, "scale": np.float32(3e4), "axis": np.int64(0)}
    return onnx_model(path / "model.onnx", nodes, {"x": X}, weights)


def test_each_jump_gets_a_cut_in_front_of_it_and_steady_steps_get_none():
    functions = {"a": np.exp, "b": lambda a: np.sin(1e4 * a), "c": np.cos, "d": np.exp}
    functions["e"] = lambda d: np.sin(1e5 * d)
    steps = {name: Step("", [before]) for before, name in zip("xabcd", functions, strict=True)}

    def run(calls, probe):
        ((value, *held),), shown = calls, {}
        for name, function in functions.items():
            shown[name] = nudged(function(value)) if probe.is_nudged else function(value)
            value = dict(zip(probe.cuts, held, strict=True)).get(name, shown[name])
        return [[value, *map(shown.get, probe.shown)]]

    assert stabilizing_cuts(Dataflow(steps, ["e"]), run, [X]) == ["a", "d"]


@pytest.mark.slow
def test_a_right_build_passes_at_the_usual_tolerance_and_is_not_searched(tmp_path):
    result = built(chaotic(tmp_path), tmp_path, X, budget=20)
    assert (result.winner, result.checks.cuts) == ("tuned", ("angles",))
    assert result.checks.error < result.checks.tolerance == 1e-4
    assert any("nothing is searched" in note for note in result.notes)
    assert json.loads((tmp_path / "out/model.json").read_text())["checked"]["cuts"] == ["angles"]
    assert [each.shape for each in result.load().run({"x": X}).values()] == [(16, 32)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "wrong", "cause"),
    [
        ("Tanh", lambda w, x: w.Sigmoid(x + x) * 2.002 - 1, "at the value 'angles'"),
        ("Softsign", lambda w, x: x / (w.Abs(x) + 1.01), "elements are wrong"),
    ],
)
def test_a_small_fault_on_either_side_is_refused(tmp_path, faulty, op, wrong, cause):
    faulty(op, wrong)
    with pytest.raises(ProfilerError, match=f"own outputs jump.*{cause}") as caught:
        built(chaotic(tmp_path), tmp_path, X, budget=None)
    assert caught.value.exit_status == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_pytorch_model_is_cut_too(tmp_path):
    class Phases(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = torch.nn.Linear(700, 64), torch.nn.Linear(64, 32)

        def forward(self, x):
            return self.last(torch.sin(self.first(x).cumsum(0) * 1e5)), x.tanh()

    result = built(Phases(), tmp_path, torch.from_numpy(X), budget=None)
    assert (result.winner, result.checks.cuts) == ("tuned", ("mul",))
    assert result.checks.error < result.checks.tolerance == 1e-4
