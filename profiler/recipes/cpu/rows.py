"""The `rows` recipe: explicit loops that work a row of f32 at a time."""

from collections.abc import Callable, Iterable, Sequence
from math import prod

from ...core.target import Target
from ...emitters.activations import apply, bounded, exp_of_negative, number
from ...emitters.builder import Function, Tensor
from ...emitters.epilogue import Operands
from ...emitters.executable import buffer_of, dispatch_loops
from ...emitters.loops import Index, Values
from ...emitters.vectors import Buffer, Vectors
from ...operations.base import Operation
from ...operations.softmax import Softmax
from ...operations.transpose import Transpose
from ..base import Candidate, Knob, Recipe
from ..config import Config, Dispatch

# Below this, waking other threads costs more than they save.
_ELEMENTS_A_WORKGROUP = 16_384
_MINUS_INFINITY = "0xFF800000"


class Rows(Recipe[Softmax | Transpose]):
    name = "rows"
    help = "explicit loops that work a row at a time"
    backend = "cpu"
    operation_type = Operation
    knobs = (Knob("gm", "{} workgroups share the rows"),)
    is_opaque = True

    def supports(self, operation: Softmax | Transpose, target: Target) -> bool:
        if isinstance(operation, Transpose):
            return operation.order[-1] == len(operation.order) - 1
        return isinstance(operation, Softmax)

    def space(
        self, operation: Softmax | Transpose, target: Target, slices: int
    ) -> Iterable[Candidate]:
        elements = prod(operation.inputs[0].shape)
        for workgroups in {1, max(1, min(target.threads, elements // _ELEMENTS_A_WORKGROUP))}:
            config = Config.of(self.name, gm=workgroups if workgroups > 1 else 0)
            yield Candidate(config, elements / workgroups)

    def emit(
        self,
        function: Function,
        dispatch: Dispatch[Softmax | Transpose],
        target: Target,
        given: Operands,
    ) -> list[Tensor]:
        rows, operation = _Rows(given.tensors[0], target, dispatch.config), dispatch.operation
        if isinstance(operation, Transpose):
            _transpose(rows, operation)
        else:
            _softmax(rows)
        return [rows.call(function, operation.outputs[0].shape)]


class _Rows:
    def __init__(self, source: Tensor, target: Target, config: Config) -> None:
        self.code, self.length = Vectors("f32", target.vector_bytes), source.shape[-1]
        self.source = buffer_of("%source", source)
        self.result = Buffer("%result", self.source.size, "f32")
        self._tensor = source
        self._workgroups = config["gm"] or 1
        (place,) = self.code.workgroup_coordinates([self._workgroups])
        self.share = self.code.share(prod(source.shape[:-1]), self._workgroups, place)

    def fold(self, values: Values, step: Callable[[Index, int, Values], Values]) -> Values:
        """Call `step` with the start of each vector of a row, and its lanes that are in the row."""
        code, lanes = self.code, self.code.lanes
        whole, rest = self.length // lanes * lanes, self.length % lanes
        values = code.carry(
            "i", (0, whole, lanes), values, code.register, lambda at, v: step(at, lanes, v)
        )
        return step(whole, rest, values) if rest else values

    def copy(self, source: Buffer, start: Index, to: Index, change: Callable[[str], str]) -> None:
        code = self.code

        def one(at: Index, valid: int) -> None:
            vector = change(code.load(source, start + at, valid, code.lanes))
            code.store(vector, self.result, to + at, valid, code.lanes)

        whole, rest = divmod(self.length, code.lanes)
        with code.loop("i", 0, whole * code.lanes, code.lanes) as at:
            one(at, code.lanes)
        if rest:
            one(whole * code.lanes, rest)

    def call(self, function: Function, shape: Sequence[int]) -> Tensor:
        inputs, outputs = {self.source: self._tensor}, {self.result: shape}
        return dispatch_loops(
            function, self.code, inputs, outputs, self._workgroups, (1, self.code.lanes, 0)
        )


def _softmax(rows: _Rows) -> None:
    code, lanes = rows.code, rows.code.lanes
    lowest = code.constant("lowest", f"dense<{_MINUS_INFINITY}> : {code.register}")

    def larger(left: str, right: str) -> str:
        return bounded(code, left, "olt", right)

    def across(vector: str, combine: Callable[[str, str], str]) -> str:
        """All lanes combined, in every lane."""
        for bit in range(lanes.bit_length() - 1):
            picks = [lane ^ (1 << bit) for lane in range(lanes)]
            vector = combine(vector, code.shuffle(vector, vector, code.register, picks))
        return vector

    with code.loop("row", *rows.share) as row:
        start = row * rows.length

        def load(at: Index, valid: int) -> str:
            vector = code.load(rows.source, start + at, valid, lanes)
            picks = [lane if lane < valid else lanes for lane in range(lanes)]
            return code.shuffle(vector, lowest, code.register, picks) if valid < lanes else vector

        def add_powers(at: Index, valid: int, sums: Values) -> Values:
            powers = exp_of_negative(code, apply(code, "arith.subf", load(at, valid), peak))
            code.store(powers, rows.result, start + at, valid, lanes)
            return [code.add(sums[0], powers)]

        (peaks,) = rows.fold([lowest], lambda at, valid, best: [larger(best[0], load(at, valid))])
        peak = across(peaks, larger)
        (sums,) = rows.fold([code.zeros(lanes, "f32")], add_powers)
        scale = apply(code, "arith.divf", number(code, 1), across(sums, code.add))
        rows.copy(
            rows.result, start, start, lambda vector: apply(code, "arith.mulf", vector, scale)
        )


def _transpose(rows: _Rows, operation: Transpose) -> None:
    """By an order that keeps the last dimension last."""
    shape, order = operation.shape, operation.order
    with rows.code.loop("row", *rows.share) as row:
        start, rest = row * 0, row
        for dim in reversed(order[:-1]):
            outer = rows.code.divide(rest, shape[dim])
            start += (rest - outer * shape[dim]) * prod(shape[dim + 1 :])
            rest = outer
        rows.copy(rows.source, start, row * rows.length, lambda vector: vector)
