"""The `recurrent` recipe: every step of a recurrent layer in one dispatch."""

from collections.abc import Iterable
from functools import partial
from itertools import product

from ...core.arithmetic import ceil_div, round_up
from ...core.sizes import count_of, highest, lowest
from ...core.target import Target
from ...emitters import linalg
from ...emitters.activations import apply, fast_ops, number
from ...emitters.builder import Function, Index, Tensor, variable
from ...emitters.cells import Cells
from ...emitters.epilogue import Operands
from ...emitters.loops import Range, Values
from ...emitters.vectors import Buffer, Vectors
from ...operations.recurrence import RESET_FIRST, Recurrence
from ..base import Candidate, Knob, Recipe
from ..config import Config, Dispatch
from .loop_kernel import LoopKernel
from .sharing import Axis, Sharing

# So many sequences go through the steps together, and share each read of the weights.
_GROUP = 48
_MOST_ROWS, _MOST_VECTORS = 8, 8
# With fewer accumulators, each multiply-add waits for the one before it.
_BUSY_ACCUMULATORS = 8
# Reading a vector of weights from the second cache takes as long as so many multiply-adds.
_READ_COST = 3


class Recurrent(Recipe[Recurrence]):
    name = "recurrent"
    help = "explicit loops over all the steps, with packed weights and fused gates"
    backend = "cpu"
    operation_type = Recurrence
    knobs = (
        Knob("mr", "a register tile has {} sequences", is_required=True, highest=_MOST_ROWS),
        Knob("nr", "a register tile has {} units of one gate", is_required=True, highest=256),
        Knob(
            "order",
            words={"zigzag": "odd steps read the weights from the end, which is still cached"},
        ),
        Knob("gb", "{} workgroups share the directions", highest=2),
        Knob("gm", "{} workgroups share the sequences"),
    )
    takes_ranges = True

    def space(self, operation: Recurrence, target: Target, slices: int) -> Iterable[Candidate]:
        lanes, hidden = target.vector_bytes // 4, operation.hidden
        heights = range(1, min(operation.batch, _MOST_ROWS) + 1)
        widths = range(1, min(ceil_div(hidden, lanes), _MOST_VECTORS) + 1)
        ends = lowest(operation.size("batch")), min(operation.batch, _GROUP)
        grids = list(_sharing(operation, target).options())
        for rows, vectors in product(heights, widths):
            if rows * vectors + (vectors if rows > 1 else 0) >= target.vector_registers:
                continue
            padded = round_up(hidden, vectors * lanes) / hidden
            cost = padded * sum(_cost_of_a_row(batch, rows, vectors) for batch in ends)
            for (grid, time), order in product(grids, ({"order": "zigzag"}, {})):
                config = Config.of(self.name, mr=rows, nr=vectors * lanes, **order, **grid)
                yield Candidate(config, operation.flops * cost * time * (1 if order else 1.05))

    def problem(self, dispatch: Dispatch[Recurrence], target: Target) -> str:
        lanes = target.vector_bytes // 4
        return f"nr must be a multiple of {lanes}" if dispatch.config["nr"] % lanes else ""

    def emit(
        self, function: Function, dispatch: Dispatch[Recurrence], target: Target, given: Operands
    ) -> list[Tensor]:
        operation, config, hidden = dispatch.operation, dispatch.config, dispatch.operation.hidden
        shares, weights, *others = given.tensors
        by_gate = len(operation.passes) * operation.gates, hidden, hidden
        matrices = linalg.reshape(function.weights, weights, by_gate)
        packed = linalg.pack(function.weights, matrices, "gnk", "gnk", {"n": config["nr"]})
        shape, *last_shapes = (each.shape for each in operation.outputs)
        kernel = LoopKernel(
            Vectors("f32", target.vector_bytes),
            config,
            _sharing(operation, target),
            given.with_tensors(shares, packed, *others),
            (*shape[:2], count_of(shape[2:])),
            "f32",
        )
        _Steps(kernel, operation).emit()
        result, *lasts = kernel.call(function, shape)
        return [result, *map(partial(linalg.reshape, function), lasts, last_shapes)]


def _sharing(operation: Recurrence, target: Target) -> Sharing:
    """Workgroups cannot wait for each other, so they never share a step's units."""
    axes = Axis("gb", len(operation.passes)), Axis("gm", operation.size("batch"), repeated=0.2)
    return Sharing(target, operation.flops, *axes)


def _cost_of_a_row(batch: int, rows: int, vectors: int) -> float:
    def tile(height: int) -> float:
        return max(height * vectors, _BUSY_ACCUMULATORS) / vectors + height / vectors / 4 + 0.25

    whole, rest = divmod(batch, rows)
    return (_READ_COST + whole * tile(rows) + (tile(rest) if rest else 0)) / batch


class _Steps:
    """A step multiplies the states by the weights into scratch memory, and then applies the gates.
    The states are kept where the last ones are returned."""

    def __init__(self, kernel: LoopKernel, operation: Recurrence) -> None:
        self.kernel, self.code, self.operation = kernel, kernel.code, operation
        self.given = dict(zip((x.name for x in operation.inputs), kernel.inputs, strict=True))
        self.lasts = [
            kernel.further_result(count_of(x.shape), "f32") for x in operation.outputs[1:]
        ]
        self.hidden, self.batch = operation.hidden, operation.size("batch")
        self.padded = round_up(self.hidden, kernel.config["nr"])
        self.resets_first = operation.variant == RESET_FIRST
        self.row_length = (operation.gates + self.resets_first) * self.padded
        self.most_rows = min(highest(self.batch), _GROUP)
        self.sums = kernel.scratch(self.most_rows * self.row_length)
        quick = fast_ops(self.code)
        self.cells = Cells(
            lambda op, *x: quick.get((op, "f32"), partial(apply, self.code, op))(*x),
            partial(number, self.code),
        )

    def emit(self) -> None:
        code, passes, steps = self.code, self.operation.passes, self.operation.size("steps")
        with (
            code.loop("way", *self.kernel.share(len(passes), 0)) as self.way,
            code.blocks("group", *self.kernel.share(self.batch, 1), _GROUP) as rows,
        ):
            with code.loop("row", *rows) as row:
                code.each_vector(self.hidden, partial(self._start, row))
            is_reversed = self.way if len(passes) > 1 else int(passes[0])
            with code.loop("step", 0, steps) as step:
                self._step(rows, step, step + is_reversed * (steps - 1 - 2 * step))

    def _state_at(self, row: Index) -> Index:
        return (self.way * self.batch + row) * self.hidden

    def _start(self, row: Index, unit: Index, valid: int) -> None:
        for name, last in zip(self.operation.state_names, self.lasts, strict=True):
            at = self._state_at(row) + unit
            self.code.store(self.code.load(self.given[name] + at, valid), last + at, valid)

    def _step(self, rows: Range, step: Index, time: Index) -> None:
        code, gates, count = self.code, self.operation.gates, rows[1] - rows[0]
        is_odd = step - 2 * code.divide(step, 2) if self.kernel.config.word("order") else 0
        states = self.lasts[0] + self._state_at(rows[0])
        self._multiply(states, self.hidden, count, range(gates - self.resets_first), is_odd)
        if self.resets_first:
            with code.loop("row", *rows) as row:
                code.each_vector(self.hidden, partial(self._reset, time, row, row - rows[0]))
            reset = self.sums + gates * self.padded
            self._multiply(reset, self.row_length, count, range(gates - 1, gates), is_odd)
        with code.loop("row", *rows) as row:
            advance, rest = (
                partial(code.each_vector, self.hidden, partial(emit, time, row, row - rows[0]))
                for emit in (self._advance, self._rest)
            )
            if self.operation.has_lengths:
                code.branch(time, self._length(row), advance, rest)
            else:
                advance()

    def _length(self, row: Index) -> Index:
        code, lengths = self.code, self.given["lengths"]
        word = code.value("s", f"memref.load {lengths.name}[{code.index(row)}] : {lengths.type}")
        return variable(code.value("length", f"arith.index_cast {word} : i32 to index"))

    def _multiply(
        self, states: Buffer, stride: int, count: Index, gates: range, is_odd: Index
    ) -> None:
        code, config = self.code, self.kernel.config
        height, width = min(config["mr"], self.most_rows), config["nr"]
        first, stop = (gate * self.padded // width for gate in (gates.start, gates.stop))

        def tile(column: Index, row: Index, height: int) -> None:
            own = self.way * self.operation.gates * self.padded + column
            weights, lanes = self.given["weights"] + own * self.hidden, range(0, width, code.lanes)

            def add_term(k: Index, sums: Values) -> Values:
                loaded = [code.load(weights + k * width + lane) for lane in lanes]
                factors = [code.broadcast(states + (row + i) * stride + k) for i in range(height)]
                terms = zip(product(factors, loaded), sums, strict=True)
                return [code.multiply_add(*pair, total) for pair, total in terms]

            zeros = [code.zeros()] * (height * len(lanes))
            sums = code.carry("k", (0, self.hidden, 1), zeros, code.register, add_term)
            for (i, lane), total in zip(product(range(height), lanes), sums, strict=True):
                code.store(total, self.sums + (row + i) * self.row_length + column + lane)

        with code.loop("panel", first, stop) as panel:
            column = (panel + is_odd * (first + stop - 1 - 2 * panel)) * width
            with code.blocks("tile", 0, count, height) as (row, end):
                size = end - row
                heights = [size] if isinstance(size, int) else range(1, height + 1)
                code.switch(size, heights, partial(tile, column, row))

    def _place(self, time: Index, row: Index) -> Index:
        return (time * self.batch + row) * len(self.operation.passes) + self.way

    def _terms(
        self, time: Index, row: Index, slot: Index, unit: Index, valid: int
    ) -> tuple[Values, Values]:
        """Load each gate's share of the input, and of the state."""
        load, gates = self.code.load, self.operation.gates
        shares = self.given["shares"] + self._place(time, row) * gates * self.hidden + unit
        sums = self.sums + slot * self.row_length + unit
        return (
            [load(shares + gate * self.hidden, valid) for gate in range(gates)],
            [load(sums + gate * self.padded, valid) for gate in range(gates)],
        )

    def _reset(self, time: Index, row: Index, slot: Index, unit: Index, valid: int) -> None:
        shares, recalled = self._terms(time, row, slot, unit, valid)
        state = self.code.load(self.lasts[0] + self._state_at(row) + unit, valid)
        to = self.sums + slot * self.row_length + self.operation.gates * self.padded + unit
        self.code.store(self.cells.reset(shares[1], recalled[1], state), to, valid)

    def _advance(self, time: Index, row: Index, slot: Index, unit: Index, valid: int) -> None:
        code, operation, at = self.code, self.operation, self._state_at(row) + unit
        shares, recalled = self._terms(time, row, slot, unit, valid)
        old = code.load(self.lasts[-1] + at, valid)
        if operation.kind == "lstm":
            new = self.cells.lstm(shares, recalled, old)
        elif operation.kind == "rnn":
            new = self.cells.rnn(shares[0], recalled[0], bool(operation.variant))
        else:
            biases = self.given.get("bias")
            bias = code.load(biases + self.way * self.hidden + unit, valid) if biases else None
            new = self.cells.gru(shares, recalled, old, bias)
        for value, last in zip(new, self.lasts, strict=True):
            code.store(value, last + at, valid)
        code.store(new[0], self.kernel.result + self._place(time, row) * self.hidden + unit, valid)

    def _rest(self, time: Index, row: Index, slot: Index, unit: Index, valid: int) -> None:
        to = self.kernel.result + self._place(time, row) * self.hidden + unit
        self.code.store(self.code.zeros(), to, valid)
