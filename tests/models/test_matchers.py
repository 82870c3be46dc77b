"""Choosing among readings, the rule of exactness, and a matcher as docs/extending.md adds it."""

import json
import os
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from model_support import assert_close, best_config, builds_of, node, onnx_model, reals, tuned
from support import CPU, ROOT, cli

import profiler
from profiler.models.matching.sites import Fit, find_sites
from profiler.models.planning.configs import Configs
from profiler.models.planning.planner import plan_for
from profiler.results.tuned_json import parse_tuned


def test_a_matcher_with_its_kind_is_one_file_and_one_line(tmp_path):
    page = (ROOT / "docs" / "extending.md").read_text()
    shutil.copytree(ROOT / "profiler", tmp_path / "profiler")
    name, code = re.search(r"```py\n# (\S+/matchers/\S+)\n(.*?)```", page, re.DOTALL).groups()
    (tmp_path / name).write_text(code)
    registry = (tmp_path / name).with_name("__init__.py")
    registry.write_text(registry.read_text().replace('"rows",', '"rows",\n    "l1_norm",'))
    nodes = [node("Abs", "x", "a"), node("ReduceSum", "a axes", "total"), node("Div", "x total")]
    path = onnx_model(tmp_path / "model.onnx", nodes, {"x": (x := reals(5, 70))}, {"axes": [1]})
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    flags = ["--device=cpu", "--budget=0", "--json"]
    (op,) = json.loads(cli(tmp_path, "tune-model", path, *flags, environment=environment).stdout)[
        "ops"
    ]
    assert (op["name"], op["applied"]) == ("l1_norm_5x70_f32", True)
    assert_close(profiler.load(tmp_path / "tuned_model")(x), [x / abs(x).sum(1, keepdims=True)])


def test_the_cheapest_reading_that_has_a_config_is_taken(tmp_path, compiler):
    nodes = [node("MatMul", "q k", "s"), node("Softmax", "s", "p"), node("MatMul", "p v")]
    inputs = {"q": reals(2, 9, 8), "k": reals(2, 8, 9), "v": reals(2, 9, 8)}
    graph = builds_of(onnx_model(tmp_path / "m.onnx", nodes, inputs), tmp_path, compiler).graph()

    def readings(fit_of_attention):
        def fit(match):
            return fit_of_attention if match.operation.kind == "attention" else Fit.OWN

        return [site.reading for site in find_sites(graph, fit)]

    assert readings(Fit.OWN) == ["attention"]
    assert readings(Fit.BORROWED) == readings(Fit.NONE) == ["matmul", "rows", "matmul"]


def test_nothing_inexact_is_planned_in_front_of_a_step_function(tmp_path, compiler):
    def conv(inputs, output):
        return node("Conv", inputs, output, pads=[1] * 4)

    # Each chain has an image of its own size, by which its first convolution is known.
    chains = {
        8: [conv("x8 shared", "a"), node("Floor", "a", "y8")],
        10: [conv("x10 shared", "b"), node("MaxPool", "b", "c", kernel_shape=[2, 2])],
        12: [conv("x12 shared", "d"), node("Concat", "d d", "e", axis=1), node("Ceil", "e", "y12")],
        14: [conv("x14 shared", "f"), conv("f whole", "g"), node("Floor", "g", "y14")],
        16: [conv("x16 shared", "h"), conv("h trained", "i"), node("Floor", "i", "y16")],
        18: [conv("x18 shared", "y18")],
    }
    chains[10].append(node("Round", "c", "y10"))
    weights = {"shared": np.rint(4 * reals(32, 32, 3, 3)), "trained": reals(16, 32, 3, 3)}
    weights["whole"] = np.rint(4 * weights["trained"])
    inputs = {f"x{size}": reals(1, 32, size, size) for size in chains}
    nodes, outputs = [each for own in chains.values() for each in own], [f"y{s}" for s in chains]
    path = onnx_model(tmp_path / "model.onnx", nodes, inputs, weights, outputs)
    sites = find_sites(builds_of(path, tmp_path, compiler).graph())
    # Only the largest has a Winograd entry. The others get one by sharing its packed weights.
    _, entries = parse_tuned(tuned({sites[-1].name: best_config(sites[-1].name, "winograd")}))
    plan = plan_for(sites, Configs(CPU, entries, guesses=True))
    firsts = [
        p for p, site in zip(plan.parts, sites, strict=True) if site.weights == sites[0].weights
    ]
    assert [part.config.recipe == "winograd" for part in firsts] == [False] * 4 + [True] * 2
    assert {(part.reading, part.precision) for part in firsts} == {("conv", "f32")}
    with pytest.raises(ValueError, match="in front of a step function"):
        replace(plan, parts=(replace(firsts[0], config=firsts[-1].config),))
