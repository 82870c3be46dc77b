"""The `rows` recipe: a row's whole program in one dispatch, with a pass for each reduction."""

from collections.abc import Iterable
from functools import partial, reduce

from ...core.sizes import count_of
from ...core.target import Target
from ...emitters import linalg
from ...emitters.activations import fast_ops, larger
from ...emitters.builder import Function, Index, Tensor
from ...emitters.epilogue import REDUCE, Fused, Operands, Step, emit_step, identity_literal
from ...emitters.loops import Values
from ...emitters.vectors import Buffer, Vectors
from ...operations.row_operation import RowOperation
from ..base import Candidate, Knob, Recipe
from ..config import Config, Dispatch
from .loop_kernel import LoopKernel
from .sharing import Axis, Sharing

# Independent accumulators hide the latency of adding.
_ACCUMULATORS = 4
_EXTREMES = {"arith.maximumf": "olt", "arith.minimumf": "ogt"}


class Rows(Recipe[RowOperation]):
    name = "rows"
    help = "explicit loops that work a row at a time"
    backend = "cpu"
    operation_type = RowOperation
    knobs = (Knob("gm", "{} workgroups share the rows"),)
    takes_ranges = True

    def supports(self, operation: RowOperation, target: Target) -> bool:
        return len(operation.inputs) == 1

    def space(self, operation: RowOperation, target: Target, slices: int) -> Iterable[Candidate]:
        return row_space(self.name, operation, target)

    def problem(self, dispatch: Dispatch[RowOperation], target: Target) -> str:
        is_shared = dispatch.operation.reduces_all_rows and dispatch.config["gm"] > 1
        return "rows that are reduced together cannot be shared" if is_shared else ""

    def emit(
        self, function: Function, dispatch: Dispatch[RowOperation], target: Target, given: Operands
    ) -> list[Tensor]:
        shape, code = (
            dispatch.operation.result_shape,
            Vectors("f32", target.vector_bytes, target.features),
        )
        sizes = (1, *shape)[-3:]
        operation, sharing = dispatch.operation, row_sharing(dispatch.operation, target)
        kernel = LoopKernel(code, dispatch.config, sharing, given, sizes, given.lhs.element)
        epilogue = kernel.epilogue
        together = sizes[1] if operation.reduces_all_rows else 1
        groups = 1 if operation.reduces_all_rows else sizes[0] * sizes[1]
        further = {
            number: kernel.further_result(groups, dict(epilogue.numbered())[number].element)
            for number in epilogue.further_results
        }
        with code.loop("row", *kernel.share(groups)) as group:
            batch, row = code.digits(group, sizes[:2]) if sizes[0] != 1 else (0, group)
            program = RowProgram(kernel, batch, (row, row + together), operation.length)
            program.emit()
            for number, buffer in further.items():
                code.store(program.uniform[number], buffer + group, 1)
        result, *others = kernel.call(function, shape)
        shapes = (shape[:-1] if not operation.reduces_all_rows else (),) * len(others)
        return [result, *map(partial(linalg.reshape, function), others, shapes)]


def row_sharing(operation: RowOperation, target: Target) -> Sharing:
    rows = 1 if operation.reduces_all_rows else count_of(operation.result_shape[:-1])
    return Sharing(target, 6 * operation.inputs[0].count, Axis("gm", rows))


def row_space(recipe: str, operation: RowOperation, target: Target) -> Iterable[Candidate]:
    for knobs, time in row_sharing(operation, target).options():
        yield Candidate(Config.of(recipe, **knobs), operation.inputs[0].count * time)


class RowProgram:
    """A program works on one row, or on several if they are reduced together."""

    def __init__(
        self, kernel: LoopKernel, batch: Index, rows: tuple[Index, Index], length: int
    ) -> None:
        self.kernel, self.code, self.rows, self.length = kernel, kernel.code, rows, length
        self.place = batch, rows[0]
        operands = [Fused("bmn", kernel.element), *kernel.epilogue.operands]
        self.operands = list(zip([*kernel.inputs, *kernel.fused], operands, strict=True))
        self.steps = dict(kernel.epilogue.numbered())
        self.elements = [each.element for each in operands]
        self.elements += [step.element for step in self.steps.values()]
        self.varying = {number for number, each in enumerate(operands) if "n" in each.dims}
        for number, step in self.steps.items():
            if step.op != REDUCE and self.varying.intersection(step.arguments):
                self.varying.add(number)
        self.uniform: dict[int, str] = {}  # These values are the same all along the row.
        # An exp is cached in the result's buffer, so that the last pass need not compute it again.
        self.cached_step: int | None = None

    def emit(self) -> None:
        for number in range(len(self.elements)):
            step = self.steps.get(number)
            if step and step.op == REDUCE:
                self.uniform[number] = self._reduce(step)
            elif number not in self.varying:
                self.uniform[number] = self._value(number, 0, 1, {})

        def finish(column: Index, valid: int) -> None:
            vector = self._value(len(self.elements) - 1, column, valid, {})
            self.code.store(vector, self._result(column), valid)

        with self.code.loop("row", *self.rows) as row:
            self.place = self.place[0], row
            self.code.each_vector(self.length, finish)

    def _result(self, column: Index) -> Buffer:
        return self.kernel.result + self.kernel.at("bmn", *self.place, column)

    def _value(self, number: int, column: Index, valid: int, known: dict[int, str]) -> str:
        code = self.code
        if number in self.uniform or number in known:
            return self.uniform.get(number) or known[number]
        if number == self.cached_step:
            known[number] = code.load(self._result(column), valid)
        elif step := self.steps.get(number):
            values = [self._value(each, column, valid, known) for each in step.arguments]
            elements = [self.elements[each] for each in step.arguments]
            known[number] = emit_step(code, step, values, elements, code.lanes, fast_ops(code))
        else:
            buffer, own = self.operands[number]
            buffer += self.kernel.at(own.dims, *self.place, column)
            known[number] = code.operand(buffer, own.element, valid if "n" in own.dims else None)
        return known[number]

    def _reduce(self, step: Step) -> str:
        code, lanes, (term,) = self.code, self.code.lanes, step.arguments
        kind, literal = code.type_of(step.element), identity_literal(step.attribute, step.element)
        start = code.constant("start", f"dense<{literal}> : {kind}")
        is_exp = term in self.steps and self.steps[term].op == "math.exp"
        is_costly = is_exp and self.cached_step is None
        keeps = is_costly and step.element == self.kernel.result.element

        def combine(left: str, right: str) -> str:
            if step.attribute in _EXTREMES and step.element == "f32":
                return larger(code, left, right, _EXTREMES[step.attribute])
            return code.op(step.attribute, left, right, element=step.element)

        def add(total: str, column: Index, valid: int) -> str:
            vector = self._value(term, column, valid, {})
            if keeps:
                code.store(vector, self._result(column), valid)
            if valid < lanes:
                picks = [lane if lane < valid else lanes for lane in range(lanes)]
                vector = code.shuffle(vector, start, kind, picks)
            return combine(total, vector)

        def turn(column: Index, sums: Values) -> Values:
            return [add(total, column + place * lanes, lanes) for place, total in enumerate(sums)]

        count = 1 if is_costly or self.length < _ACCUMULATORS * lanes else _ACCUMULATORS
        whole = self.length // (count * lanes) * (count * lanes)

        def one_row(row: Index, sums: Values) -> Values:
            self.place = self.place[0], row
            bounds = 0, whole, count * lanes
            if (step.attribute, step.element) == ("arith.addf", "f32"):
                first, *others = code.summed("lane", bounds, whole // bounds[2], sums, turn)
            else:
                first, *others = code.carry("lane", bounds, sums, kind, turn)
            for lane, valid in code.split(self.length - whole):
                first = add(first, whole + lane, valid)
            return [first, *others]

        total = reduce(combine, code.carry("row", (*self.rows, 1), [start] * count, kind, one_row))
        self.place = self.place[0], self.rows[0]
        self.cached_step = term if keeps else self.cached_step
        return code.reduce_lanes(total, combine, step.element)
