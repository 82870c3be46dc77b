"""The recurrence of an LSTM, a GRU or a plain RNN. The input's product is a matmul of its own."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from ..core.arrays import Array
from ..core.errors import ProfilerError
from ..core.sizes import Shape, crossed
from ..emitters import linalg
from ..emitters.builder import Function, Index, Tensor
from ..emitters.epilogue import Operands
from ..emitters.recurrences import PlainRecurrence
from .base import Operand
from .cases import Case
from .names import RANGE_PATTERN, SIZE_PATTERN, parse_sizes_of_name
from .sequential import Sequential

DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
"""Each has a flag for each of its passes, which is set if that starts from the end."""
RELU, RESET_FIRST = "relu", "resetfirst"
_GATES = {"lstm": 4, "gru": 3, "rnn": 1}
_VARIANTS = {RELU: "rnn", RESET_FIRST: "gru"}
_NAME = re.compile(
    rf"({RANGE_PATTERN}x{RANGE_PATTERN}x{SIZE_PATTERN})_f32(?:_({'|'.join(DIRECTIONS)}))?"
    rf"(?:_({'|'.join(_VARIANTS)}))?(_lengths)?"
)
# A state forgets, so its error stays within a few steps' roundings.
_RELATIVE_ERROR = 1e-5
_MOST_CHECKED_STEPS, _MOST_CHECKED_BATCH = 200, 100


@dataclass(frozen=True)
class Recurrence(Sequential):
    """Gates are in ONNX's order, and their biases are part of the input's shares."""

    steps: int
    batch: int
    hidden: int
    direction: str = "forward"
    variant: str = ""
    """An RNN may have a ReLU for its tanh, and a GRU may reset its state before the product."""
    has_lengths: bool = False

    kinds = tuple(_GATES)
    dynamic_fields = ("steps", "batch")
    example = "lstm_64x1x256_f32_bidirectional: steps, batch, hidden units, type and direction"
    suite_keys: ClassVar[Mapping[str, str | None]] = {
        **Sequential.suite_keys,
        "direction": "forward",
    }

    def __post_init__(self) -> None:
        if self.variant and _VARIANTS.get(self.variant) != self.kind:
            raise ProfilerError(f"{self.variant} does not apply to the kind {self.kind}.")
        super().__post_init__()

    @classmethod
    def from_name(cls, kind: str, rest: str) -> "Recurrence | None":
        if not (match := _NAME.fullmatch(rest)):
            return None
        sizes = dict(zip(("steps", "batch", "hidden"), parse_sizes_of_name(match[1]), strict=True))
        form = {"direction": match[2] or "forward", "variant": match[3] or ""}
        return cls.sized(kind, **sizes, **form, has_lengths=bool(match[4]))

    @classmethod
    def of_operands(cls, kind: str, form: Sequence[str], shapes: Sequence[Shape]) -> "Recurrence":
        sizes = {"steps": shapes[0][0], "batch": shapes[0][1], "hidden": shapes[1][2]}
        words = dict(zip(("direction", "variant"), form, strict=False))
        return cls.sized(kind, **sizes, **words, has_lengths=len(shapes[-1]) == 1)

    @property
    def name(self) -> str:
        sizes = crossed([self.size("steps"), self.size("batch"), self.hidden])
        form = self.direction, self.variant, "lengths" * self.has_lengths
        return "_".join([self.kind, sizes, "f32", *filter(None, form)])

    @property
    def gates(self) -> int:
        return _GATES[self.kind]

    @property
    def passes(self) -> tuple[bool, ...]:
        return DIRECTIONS[self.direction]

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("state", "memory") if self.kind == "lstm" else ("state",)

    @property
    def inputs(self) -> list[Operand]:
        ways, batch, width = len(self.passes), self.size("batch"), self.gates * self.hidden
        has_bias = self.kind == "gru" and not self.variant
        return [
            Operand("shares", (self.size("steps"), batch, ways, width), "f32"),
            Operand("weights", (ways, width, self.hidden), "f32", is_constant=True),
            *[Operand("bias", (ways, self.hidden), "f32", is_constant=True)] * has_bias,
            *(Operand(name, (ways, batch, self.hidden), "f32") for name in self.state_names),
            *[Operand("lengths", (batch,), "i32")] * self.has_lengths,
        ]

    @property
    def outputs(self) -> list[Operand]:
        ways, batch = len(self.passes), self.size("batch")
        return [
            Operand("result", (self.size("steps"), batch, ways, self.hidden), "f32"),
            *(Operand(f"last_{n}", (ways, batch, self.hidden), "f32") for n in self.state_names),
        ]

    @property
    def flops(self) -> int:
        return 2 * self.steps * self.batch * len(self.passes) * self.gates * self.hidden**2

    @property
    def family(self) -> Hashable:
        return self.kind, self.variant, len(self.passes)

    def reference(self, arrays: Sequence[Array]) -> list[Array]:
        given = {each.name: array for each, array in zip(self.inputs, arrays, strict=True)}
        shares, lasts = given["shares"], [given[name].copy() for name in self.state_names]
        lengths = given.get("lengths", np.full(shares.shape[1], len(shares)))
        result = np.zeros((*shares.shape[:3], self.hidden), shares.dtype)
        for way, is_reversed in enumerate(self.passes):
            weights = np.split(given["weights"][way].T, self.gates, 1)
            bias = given["bias"][way] if "bias" in given else None
            for time in range(len(shares))[:: -1 if is_reversed else 1]:
                runs, old = time < lengths, [each[way] for each in lasts]
                new = self._next(np.split(shares[time, :, way], self.gates, 1), weights, bias, old)
                result[time, runs, way] = new[0][runs]
                for last, value in zip(old, new, strict=True):
                    last[runs] = value[runs]
        return [result, *lasts]

    def _next(
        self, shares: list[Array], weights: list[Array], bias: Array | None, old: list[Array]
    ) -> list[Array]:
        totals = [share + old[0] @ own for share, own in zip(shares, weights, strict=True)]
        if self.kind == "rnn":
            return [np.maximum(totals[0], 0) if self.variant else np.tanh(totals[0])]
        gates = [(1 + np.tanh(total / 2)) / 2 for total in totals[:-1]]
        if self.kind == "lstm":
            memory = gates[2] * old[1] + gates[0] * np.tanh(totals[3])
            return [gates[1] * np.tanh(memory), memory]
        update, reset = gates
        if bias is None:
            recalled = (reset * old[0]) @ weights[2]
        else:
            recalled = reset * (old[0] @ weights[2] + bias)
        return [(1 - update) * np.tanh(shares[2] + recalled) + update * old[0]]

    def sample_arguments(self) -> list[Array]:
        """Larger weights would make the recurrence chaotic."""
        arrays = super().sample_arguments()
        arrays[1] /= np.float32(self.hidden**0.5)
        if self.has_lengths:
            arrays[-1] = self.steps - np.arange(self.batch, dtype=np.int32) * 3 % (self.steps + 1)
        return arrays

    def case_of(self, label: str, arrays: Sequence[Array]) -> Case:
        case = super().case_of(label, arrays)
        return Case(label, arrays, case.expected, relative=_RELATIVE_ERROR)

    def cases_in_range(self) -> list[Case]:
        return self.separate_cases({"steps": _MOST_CHECKED_STEPS, "batch": _MOST_CHECKED_BATCH})

    def in_linalg(self, function: Function, given: Operands) -> list[Tensor]:
        tensors = {each.name: x for each, x in zip(self.inputs, given.tensors, strict=True)}
        batch, hidden = self.size("batch"), self.hidden
        plain = PlainRecurrence(function, batch, hidden)
        result, *lasts = (function.empty(each.shape, "f32") for each in self.outputs)
        for way in range(len(self.passes)):
            window = (way, 0, 0), (0, batch, hidden)
            firsts = [plain.part(tensors[name], *window) for name in self.state_names]
            step = partial(self._plain_step, function, plain, tensors, way)
            result, *states = linalg.carrying_loop(
                function, self.size("steps"), [result, *firsts], step
            )
            pairs = zip(states, lasts, strict=True)
            lasts = [plain.put(state.name, last, *window) for state, last in pairs]
        return [result, *lasts]

    def _plain_step(
        self,
        function: Function,
        plain: PlainRecurrence,
        tensors: Mapping[str, Tensor],
        way: int,
        number: Index,
        carried: Sequence[Tensor],
    ) -> list[str]:
        hidden, cells, old = self.hidden, plain.cells, [each.name for each in carried[1:]]
        time = self.size("steps") - 1 - number if self.passes[way] else number
        row, starts = (0, self.size("batch"), 0, hidden), range(0, self.gates * hidden, hidden)
        shares = [plain.part(tensors["shares"], (time, 0, way, at), row).name for at in starts]
        weights = [
            plain.part(tensors["weights"], (way, at, 0), (0, hidden, hidden)) for at in starts
        ]
        recalled = [plain.product(old[0], each) for each in weights]
        if self.kind == "lstm":
            new = cells.lstm(shares, recalled, old[1])
        elif self.kind == "rnn":
            new = cells.rnn(shares[0], recalled[0], bool(self.variant))
        elif self.variant:
            recalled[2] = plain.product(cells.reset(shares[1], recalled[1], old[0]), weights[2])
            new = cells.gru(shares, recalled, old[0], None)
        else:
            bias = linalg.crop(function, tensors["bias"], (1, hidden), (way, 0))
            spread = plain.spread(linalg.reshape(function, bias, [hidden]), "n")
            new = cells.gru(shares, recalled, old[0], spread.name)
        output = new[0]
        if self.has_lengths:
            output, *new = plain.while_running(tensors["lengths"], time, new, old)
        return [plain.put(output, carried[0], (time, 0, way, 0), row).name, *new]
