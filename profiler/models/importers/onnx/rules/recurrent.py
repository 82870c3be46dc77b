"""RNN, GRU and LSTM. The usual cells are a product and a recurrence, and any other is a loop."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from onnx_ir import Shape, Value

from .....operations.recurrence import DIRECTIONS, RELU, RESET_FIRST
from ..writer import (
    FLOAT,
    INT32,
    INT64,
    UnsupportedError,
    Writer,
    dtype_of,
    padded_inputs,
    rule,
    size_of,
)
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
def usual_recurrence(
    w: Writer,
    *inputs: Value,
    activations: Sequence[str] = (),
    direction: str = "forward",
    layout: int = 0,
    linear_before_reset: int = 0,
    **others: object,
) -> list[Value] | None:
    x, weights, recurrences, biases, lengths, *starts, peepholes = padded_inputs(inputs, 8)
    op, ways = w.node.op_type, len(DIRECTIONS.get(direction, ()))
    names = [name.capitalize() for name in activations[: ways * len(_USUAL[op])]]
    is_rectified = op == "RNN" and names == ["Relu"] * ways
    is_usual = is_rectified or names in ([], _USUAL[op] * ways)
    has_extras = peepholes or "clip" in others or others.get("input_forget")
    if has_extras or not is_usual or not ways or dtype_of(x) != FLOAT:
        return None
    hidden, width = size_of(recurrences, 2), size_of(recurrences, 1)
    resets_late = op == "GRU" and linear_before_reset
    variant = RELU if is_rectified else RESET_FIRST if op == "GRU" and not resets_late else ""
    x = w.moved(x, layout, 0)
    shares = w.MatMul(x, w.Transpose(w.reshape(weights, ways * width, -1)))
    late = w.full([ways, hidden], 0, FLOAT)
    if biases:
        own = w.part(biases, width, 2 * width)
        if resets_late:  # The last gate's bias is reset along with the state's product.
            own, late = w.Concat(w.part(own, 0, -hidden), late, axis=1), w.part(own, -hidden, width)
        shares += w.reshape(w.part(biases, 0, width) + own, -1)
    zeros = w.full(w.sizes(ways, w.size(x, 1), hidden), 0, FLOAT)
    states = [w.moved(each, layout, 0) if each else zeros for each in starts[: 1 + (op == "LSTM")]]
    outputs, *finals = w.write_many(
        1 + len(states),
        "KeptWhole",
        w.reshape(shares, 0, 0, ways, width),
        w.reshape(recurrences, ways, width, hidden),
        *[late] * bool(resets_late),
        *states,
        *([w.cast(lengths, INT32)] if lengths else []),
        form=f"{op.lower()} {direction} {variant}",
        is_final=True,
    )
    steps, batch, _ = x.shape
    outputs.type, outputs.shape = x.type, Shape([steps, batch, ways, hidden])
    for final in finals:
        final.type, final.shape = x.type, Shape([ways, batch, hidden])
    if lengths:
        finals = [w.Where(w.Greater(w.along(lengths, 1, 3), 0), each, 0) for each in finals]
    return [w.moved(outputs, 1, 0 if layout else 2), *(w.moved(x, layout, 0) for x in finals)]


@rule("RNN GRU LSTM")
def recurrent_loop(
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
