"""Seeded graphs of the ops that we replace and of those between them, against their source."""

import random

import numpy as np
import pytest
from model_support import assert_close, built, node, onnx_model, reals, source_outputs


class Graph:
    def __init__(self, seed):
        self.pick, self.nodes, self.weights = random.Random(seed), [], {}

    def __call__(self, op, *inputs, **attributes):
        names = []
        for each in inputs:
            names.append(each if type(each) is str else f"w{len(self.weights)}")
            self.weights |= {} if type(each) is str else {names[-1]: each}
        self.nodes.append(node(op, " ".join(names), f"v{len(self.nodes)}", **attributes))
        return self.nodes[-1].output[0]

    def activated(self, x):
        op = self.pick.choice(["Relu", "Sigmoid", "Tanh", "Erf", "HardSwish", "Abs", "Identity"])
        return self(op, x)

    def on_image(self, x, channels):
        """Returns the result, and its channels."""
        pick, size = self.pick, self.pick.choice([1, 2, 3, 3, 5])
        window = {"kernel_shape": [size] * 2, "pads": [pick.randrange(size) for _ in "abcd"]}
        window["strides"] = [pick.choice([1, 1, 2]) for _ in "hw"]
        match pick.choice(
            ["conv", "conv", "transposed", "pool", "concat", "excite", "shuffle", "residual"]
        ):
            case "conv":
                groups = pick.choice([1, 2, channels])
                n = channels if groups == channels else pick.choice([8, 12, 20])
                filters = reals(n, channels // groups, size, size) / size
                return self.activated(self("Conv", x, filters, reals(n), group=groups, **window)), n
            case "transposed":
                return self("ConvTranspose", x, reals(channels, 6, size, size) / 4, **window), 6
            case "pool":
                return self("MaxPool", x, **window), channels
            case "concat":
                return self("Concat", x, self.activated(x), axis=1), 2 * channels
            case "excite":
                return self("Mul", x, self("Sigmoid", self("GlobalAveragePool", x))), channels
            case "shuffle":
                return self("Transpose", x, perm=[0, 1, 3, 2]), channels
        return self(
            "Add", x, self("Conv", x, reals(channels, channels, 3, 3) / 8, pads=[1] * 4)
        ), channels

    def on_rows(self, x, width):
        pick = self.pick
        match pick.choice(["linear", "linear", "norm", "softmax", "attention", "slice", "gate"]):
            case "linear":
                n = pick.choice([2, 10, 34])
                return self.activated(
                    self("Add", self("MatMul", x, reals(width, n) / 2), reals(n))
                ), n
            case "norm":
                return self(
                    "LayerNormalization", self("Add", x, reals(width)), reals(width), reals(width)
                ), width
            case "softmax":
                return self("Softmax", x, axis=pick.choice([1, 2])), width
            case "attention":
                scores = self("MatMul", self("Tanh", x), self("Transpose", x, perm=[0, 2, 1]))
                return self("MatMul", self("Softmax", self("Div", scores, np.float32(3))), x), width
            case "slice" if width > 4:
                return self("Slice", x, [1], [width - 1], [2]), width - 2
        return self("Mul", x, self("Sigmoid", self("MatMul", x, reals(width, 1)))), width


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]
)
def test_a_random_graph_gives_its_source_s_values(tmp_path, seed):
    graph, outputs = Graph(seed), []
    for name, step in [("image", graph.on_image), ("rows", graph.on_rows)] * 2:
        value = name, 6
        for _ in range(4):
            value = step(*value)
        outputs.append(value[0])
    first = "batch" if seed % 2 else 2
    inputs = {"image": (np.float32, [first, 6, 41, 38]), "rows": (np.float32, [first, 11, 6])}
    path = onnx_model(tmp_path / "model.onnx", graph.nodes, inputs, graph.weights, outputs)
    result = built(path, tmp_path, dims={"batch": "1..3"} if seed % 2 else {})
    assert sum(op.applied for op in result.ops) > 3
    arrays = {"image": reals(2, 6, 41, 38), "rows": reals(2, 11, 6)}
    assert_close(result.load()(**arrays), source_outputs(path, **arrays), 1e-4)
