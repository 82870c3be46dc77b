"""RNN, GRU and LSTM. IREE ignores their lengths, their peepholes and most of their attributes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from onnx_ir import Value

from ..writer import INT64, UnsupportedError, Writer, dtype_of, padded_inputs, rule, size_of
from .control import flipped, loop, row_of

Activation = Callable[[Writer, Value], Value]
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_PARAMETERS: dict[str, dict[str, float]] = {
    **{name: {} for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")},
    "Affine": {"alpha": 1, "beta": 0},
    "ScaledTanh": {"alpha": 1, "beta": 1},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "ThresholdedRelu": {"alpha": 1.0},
    "Elu": {"alpha": 1.0},
}


def _activation(name: str, given: dict[str, Iterator[float]]) -> Activation:
    """Each activation takes the next of the alphas and betas, if it has such a parameter."""
    op = next((each for each in _PARAMETERS if each.lower() == name.lower()), None)
    if op is None:
        raise UnsupportedError(f"its activation {name} is not one of ONNX's")
    own = {key: next(given[key], default) for key, default in _PARAMETERS[op].items()}
    if op == "Affine":
        return lambda w, x: x * own["alpha"] + own["beta"]
    if op == "ScaledTanh":
        return lambda w, x: w.Tanh(x * own["beta"]) * own["alpha"]
    return lambda w, x: w.write(op, x, **own)


@dataclass(frozen=True)
class _Cell:
    """The recurrence in one direction. A step takes the input's share of the gates."""

    weights: Value
    """The recurrent weights are [hidden, gates × hidden]."""
    bias: Value | None
    peepholes: Value | None
    activations: Sequence[Activation]
    clip: float | None
    is_variant: bool
    """True for a GRU's linear_before_reset, and an LSTM's input_forget."""

    def gate(self, w: Writer, x: Value, first: int, count: int = 1) -> Value:
        hidden = size_of(self.weights, 0)
        return w.part(x, first * hidden, (first + count) * hidden)

    def activated(self, w: Writer, x: Value, which: int) -> Value:
        return self.activations[which](
            w, x if self.clip is None else w.Clip(x, -self.clip, self.clip)
        )

    def recurrence(self, w: Writer, state: Value, first: int, count: int) -> Value:
        product = w.MatMul(state, self.gate(w, self.weights, first, count))
        return product + self.gate(w, self.bias, first, count) if self.bias else product

    def rnn(self, w: Writer, x: Value, state: Value) -> list[Value]:
        return [self.activated(w, x + self.recurrence(w, state, 0, 1), 0)]

    def gru(self, w: Writer, x: Value, state: Value) -> list[Value]:
        gates = self.activated(w, self.gate(w, x, 0, 2) + self.recurrence(w, state, 0, 2), 0)
        update, reset = self.gate(w, gates, 0), self.gate(w, gates, 1)
        if self.is_variant:
            recalled = reset * self.recurrence(w, state, 2, 1)
        else:
            recalled = self.recurrence(w, reset * state, 2, 1)
        candidate = self.activated(w, self.gate(w, x, 2) + recalled, 1)
        return [(1 - update) * candidate + update * state]

    def lstm(self, w: Writer, x: Value, state: Value, memory: Value) -> list[Value]:
        gates = x + self.recurrence(w, state, 0, 4)

        def opened(gate: int, seen: Value) -> Value:
            total = self.gate(w, gates, gate)
            if self.peepholes:
                total += self.gate(w, self.peepholes, gate) * seen
            return self.activated(w, total, 0)

        admit = opened(0, memory)
        keep = 1 - admit if self.is_variant else opened(2, memory)
        memory = keep * memory + admit * self.activated(w, self.gate(w, gates, 3), 1)
        return [opened(1, memory) * self.activations[2](w, memory), memory]


@rule("RNN GRU LSTM")
def recurrent(
    w: Writer,
    *inputs: Value,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
    input_forget: int = 0,
) -> list[Value]:
    x, weights, recurrences, biases, lengths, *starts, peepholes = padded_inputs(inputs, 8)
    op, hidden, width = w.node.op_type, size_of(recurrences, 2), size_of(recurrences, 1)
    given = {"alpha": iter(activation_alpha), "beta": iter(activation_beta)}
    functions = [_activation(name, given) for name in activations or _USUAL[op] * 2]
    x = w.moved(x, layout, 0)
    zeros = w.full(w.sizes(w.size(x, 1), hidden), 0, dtype_of(x))
    by_direction = []
    for way in range(2 if direction == "bidirectional" else 1):
        shares = w.MatMul(x, w.Transpose(w.at(weights, way)))
        if biases:
            shares += w.part(w.at(biases, way), 0, width)
        cell = _Cell(
            w.Transpose(w.at(recurrences, way)),
            biases and w.part(w.at(biases, way), width, 2 * width),
            peepholes and w.at(peepholes, way),
            functions[way * len(_USUAL[op]) :],
            clip,
            bool(linear_before_reset or input_forget),
        )
        states = [
            w.at(each, way, layout) if each else zeros for each in starts[: 1 + (op == "LSTM")]
        ]
        is_reversed = way == 1 or direction == "reverse"
        by_direction.append(
            _run(w, getattr(cell, op.lower()), shares, states, lengths, is_reversed)
        )
    *finals, outputs = (
        w.Concat(*(w.Unsqueeze(each, [-3]) for each in parts), axis=-3)
        for parts in zip(*by_direction, strict=True)
    )
    if layout:
        return [w.moved(outputs, 2, 0), *(w.moved(each, 1, 0) for each in finals)]
    return [outputs, *finals]


def _run(
    w: Writer,
    step: Callable[..., list[Value]],
    shares: Value,
    states: Sequence[Value],
    lengths: Value | None,
    is_reversed: bool,
) -> list[Value]:
    """Return the last states and the outputs. Past its length, a sequence keeps its state and
    gives zeros."""
    ends = lengths and w.along(w.cast(lengths, INT64), 1, 3)
    inputs = [shares, w.Less(w.indices(shares, 0), ends)] if ends else [shares]
    inputs = [flipped(w, each) if is_reversed else each for each in inputs]

    def trip(w: Writer, number: Value, old: Sequence[Value]) -> list[Value]:
        x, *runs = (row_of(w, each, number) for each in inputs)
        new = step(w, x, *old)
        if not runs:
            return [*new, new[0]]
        return [w.Where(*runs, *pair) for pair in zip([*new, new[0]], [*old, 0], strict=True)]

    *finals, outputs = loop(w, w.size(shares, 0), states, trip)
    if ends:
        finals = [w.Where(w.Greater(ends, 0), each, 0) for each in finals]
    return [*finals, flipped(w, outputs) if is_reversed else outputs]
