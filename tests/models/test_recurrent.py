"""LSTM, GRU and RNN: as operations of their own, and in models from ONNX and PyTorch."""

import numpy as np
import pytest
from model_support import (
    assert_close,
    built,
    kinds_in,
    node,
    onnx_model,
    reals,
    source_outputs,
)
from support import CPU, failures

import profiler
from profiler import Operation, ProfilerError
from profiler.generators.configs import candidates
from profiler.recipes.config import DEFAULT_CONFIG

NAMES = [
    "lstm_1..9x1..60x20_f32_bidirectional_lengths",
    "gru_5x7x37_f32_reverse",
    "gru_4x1..3x18_f32_bidirectional_resetfirst_lengths",
    "rnn_6x1x3_f32_forward_relu",
    "rnn_1x50x64_f32_bidirectional",
]


def test_names():
    assert [Operation.parse(name).name for name in NAMES] == NAMES
    assert Operation.parse("lstm_4x1x8_f32").name == "lstm_4x1x8_f32_forward"
    for name in ("lstm_4x1x8_f32_relu", "gru_4x1x8..9_f32", "rnn_0x1x8_f32", "lstm_4x8_f32"):
        with pytest.raises(ProfilerError):
            Operation.parse(name)


@pytest.mark.slow
def test_every_cell_is_right_as_a_kernel_and_as_plain_loops(compiler, runner):
    configs = {}
    for operation in map(Operation.parse, NAMES):
        best, *_, worst = (each.config for each in candidates(operation, CPU))
        configs[operation] = [DEFAULT_CONFIG, best.but(gm=2), worst]
    assert failures(compiler, runner, configs) == {}


def test_onnx_layers_of_any_length_and_batch(tmp_path):
    def layer(op, gates, ways, inputs, outputs, **attributes):
        shapes = {"w": (ways, gates * 19, 6), "r": (ways, gates * 19, 19), "b": (ways, gates * 38)}
        name = outputs.split()[0]
        weights.update({name + key: reals(*shape) / 3 for key, shape in shapes.items()})
        return node(
            op, f"x {name}w {name}r {name}b {inputs}", outputs, hidden_size=19, **attributes
        )

    weights, both = {}, {"direction": "bidirectional"}
    nodes = [
        layer("LSTM", 4, 2, "lengths state state", "a last memory", **both),
        layer("GRU", 3, 2, "- state", "b", linear_before_reset=1, **both),
        layer("GRU", 3, 1, "lengths", "c final", direction="reverse"),
    ]
    inputs = {
        "x": (np.float32, ["steps", "batch", 6]),
        "lengths": (np.int32, ["batch"]),
        "state": (np.float32, [2, "batch", 19]),
    }
    outputs = ["a", "last", "memory", "b", "c", "final"]
    path = onnx_model(tmp_path / "layers.onnx", nodes, inputs, weights, outputs)
    result = built(path, tmp_path, dims={"steps": "1..40", "batch": "1..5"})
    assert kinds_in(result) == {"matmul", "lstm", "gru"}
    model = profiler.load(tmp_path / "out")
    for lengths in ([1], [33, 0, 7, 32, 1]):
        arrays = {
            "x": reals(max(lengths), len(lengths), 6),
            "lengths": np.int32(lengths),
            "state": reals(2, len(lengths), 19),
        }
        assert_close(list(model(**arrays)), source_outputs(path, **arrays))


@pytest.mark.slow
def test_pytorch_layers_are_not_unrolled_and_pass_their_checks(tmp_path):
    torch = pytest.importorskip("torch")

    class Layers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(5, 12, 2, batch_first=True, bidirectional=True)
            self.gru = torch.nn.GRU(24, 7)
            self.rnn = torch.nn.RNN(7, 9, nonlinearity="relu", bias=False)

        def forward(self, x, first):
            x, (state, memory) = self.lstm(x)
            x, last = self.gru(x, first)
            return self.rnn(x)[0], state, memory, last

    module, arrays = Layers().eval(), (reals(3, 11, 5), reals(1, 11, 7))
    result = built(module, tmp_path, *arrays, budget=None)
    assert kinds_in(result) == {"matmul", "lstm", "gru", "rnn"}
    with torch.no_grad():
        expected = module(*map(torch.as_tensor, arrays))
    assert_close(list(profiler.load(tmp_path / "out")(*arrays)), expected)
