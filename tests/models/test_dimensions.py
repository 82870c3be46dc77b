"""Dynamic dimensions that the user has not given."""

import shlex

import numpy as np
import pytest
from model_support import node, onnx_model, reals
from support import cli

from profiler import ProfilerError
from profiler.models.importers.onnx.files import load
from profiler.models.importers.onnx.implied import implied_sizes
from profiler.models.signature import Input, Sizes, parse_dims


def test_the_graph_gives_the_sizes_that_it_fixes_and_no_others(tmp_path):
    nodes = [
        node("Relu", "x", "r"),
        node("MatMul", "r w", "product"),
        node("Concat", "cache product", "joined", axis=0),
        node("Conv", "image filters", "features", group=2),
        node("Reshape", "flat shape", "folded"),
        node("Gemm", "turned w", "other", transA=1),
        node("Add", "free one", "shifted"),
    ]
    shapes = {
        "x": ["rows", "width"],
        "cache": ["past", "head"],
        "image": ["batch", "channels", "height", 9],
        "flat": [2, "count"],
        "turned": ["depth", "columns"],
        "free": ["length"],
    }
    weights = {"w": reals(5, 7), "filters": reals(4, 3, 1, 1), "shape": [4, 6], "one": reals(1)}
    inputs = {name: (np.float32, shape) for name, shape in shapes.items()}
    outputs = ["joined", "features", "folded", "other", "shifted"]
    model, _ = load(onnx_model(tmp_path / "m.onnx", nodes, inputs, weights, outputs))
    found = implied_sizes(model, [Input.declared(*each) for each in shapes.items()])
    assert found == {"width": 5, "head": 7, "channels": 6, "count": 12, "depth": 5}


def test_the_message_has_a_command_that_can_be_pasted(tmp_path):
    inputs = {"x": (np.float32, ["Max(1, user's n)", None])}
    onnx_model(tmp_path / "my model.onnx", [node("MatMul", "x w")], inputs, {"w": reals(5, 7)})
    given = ["tune-model", "my model.onnx", "--budget=0", "--device=cpu"]
    program, *words = shlex.split(cli(tmp_path, *given, status=2).stderr.splitlines()[-1])
    assert [program, *words] == ["dispatch-profiler", *given, "--dim", "Max(1, user's n)=1"]
    assert "matmul_1x7x5" in cli(tmp_path, *words).stdout


def test_a_caller_in_python_is_given_the_keyword():
    ids = Input.declared("ids", ["batch", "tokens"])
    mask = Input.declared("mask", ["batch", "past + tokens"])
    cache = Input.declared("cache", ["batch", 3, "past", 64])
    with pytest.raises(ProfilerError) as caught:
        Sizes({"batch": 2}).fix([ids, mask, cache])
    assert str(caught.value).endswith(
        "{'batch': 2, 'tokens': 1, 'past + tokens': 128, 'past': 127}"
    )
    assert parse_dims(["a=1, Max(1, n)=2..3,", "b=4"]) == {"a": "1", "Max(1, n)": "2..3", "b": "4"}
