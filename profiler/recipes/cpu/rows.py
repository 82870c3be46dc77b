"""The `rows` recipe: a row's whole program in one dispatch, with a pass for each reduction."""

from collections.abc import Iterable
from functools import reduce

from ...core.target import Target
from ...emitters.activations import fast_ops, larger
from ...emitters.builder import Function, Index, Tensor
from ...emitters.epilogue import REDUCE, Fused, Operands, Step, emit_step, identity_literal
from ...emitters.loops import Values
from ...emitters.vectors import Vectors, vector_type
from ...operations.row_operation import RowOperation
from ..base import Candidate, Knob, Recipe
from ..config import Config, Dispatch
from .loop_kernel import LoopKernel, if_several, workgroup_counts

# Independent sums, to hide the latency of adding.
_SUMS = 4


class Rows(Recipe[RowOperation]):
    name = "rows"
    help = "explicit loops that work a row at a time"
    backend = "cpu"
    operation_type = RowOperation
    knobs = (Knob("gm", "{} workgroups share the rows"),)
    takes_ranges = True

    def space(self, operation: RowOperation, target: Target, slices: int) -> Iterable[Candidate]:
        elements = operation.inputs[0].count
        for workgroups in workgroup_counts(target, 6 * elements, elements // operation.length):
            yield Candidate(Config.of(self.name, gm=if_several(workgroups)), elements / workgroups)

    def emit(
        self, function: Function, dispatch: Dispatch[RowOperation], target: Target, given: Operands
    ) -> list[Tensor]:
        shape, code = dispatch.operation.result_shape, Vectors("f32", target.vector_bytes)
        sizes = (1, *shape)[-3:]
        kernel = LoopKernel(code, given, sizes, given.lhs.element, [dispatch.config["gm"]])
        with code.loop("row", *kernel.share(sizes[0] * sizes[1])) as row:
            batch, row = code.digits(row, sizes[:2]) if sizes[0] != 1 else (0, row)
            _Row(kernel, batch, row, dispatch.operation.length).emit()
        return [kernel.call(function, shape, (1, code.lanes, 0))]


class _Row:
    def __init__(self, kernel: LoopKernel, batch: Index, row: Index, length: int) -> None:
        self.kernel, self.code, self.place, self.length = kernel, kernel.code, (batch, row), length
        operands = [Fused("bmn", kernel.element), *kernel.epilogue.operands]
        self.operands = list(zip([*kernel.inputs, *kernel.fused], operands, strict=True))
        self.steps = dict(kernel.epilogue.numbered())
        self.elements = [each.element for each in operands] + [
            s.element for s in self.steps.values()
        ]
        self.varying = {number for number, each in enumerate(operands) if "n" in each.dims}
        for number, step in self.steps.items():
            if step.op != REDUCE and self.varying.intersection(step.arguments):
                self.varying.add(number)
        self.uniform: dict[int, str] = {}
        """The values that are the same all along the row."""
        self.kept: int | None = None
        """A costly value, which waits in the result for the last pass."""

    def emit(self) -> None:
        for number in range(len(self.elements)):
            step = self.steps.get(number)
            if step and step.op == REDUCE:
                self.uniform[number] = self._reduce(step)
            elif number not in self.varying:
                self.uniform[number] = self._value(number, 0, 1, {})

        def finish(column: Index, valid: int) -> None:
            self._store(self._value(len(self.elements) - 1, column, valid, {}), column, valid)

        self.kernel.each_vector(self.length, finish)

    def _store(self, vector: str, column: Index, valid: int) -> None:
        at = self.kernel.at("bmn", *self.place, column)
        self.code.store(vector, self.kernel.result, at, valid, self.code.lanes)

    def _value(self, number: int, column: Index, valid: int, known: dict[int, str]) -> str:
        code = self.code
        if number in self.uniform or number in known:
            return self.uniform.get(number) or known[number]
        if number == self.kept:
            at = self.kernel.at("bmn", *self.place, column)
            known[number] = code.load(self.kernel.result, at, valid, code.lanes)
        elif step := self.steps.get(number):
            values = [self._value(each, column, valid, known) for each in step.arguments]
            elements = [self.elements[each] for each in step.arguments]
            known[number] = emit_step(code, step, values, elements, code.lanes, fast_ops(code))
        else:
            buffer, own = self.operands[number]
            at = self.kernel.at(own.dims, *self.place, column)
            known[number] = code.operand(
                buffer, own.element, at, valid if "n" in own.dims else None
            )
        return known[number]

    def _reduce(self, step: Step) -> str:
        code, lanes, (term,) = self.code, self.code.lanes, step.arguments
        kind, literal = (
            vector_type(lanes, step.element),
            identity_literal(step.attribute, step.element),
        )
        start = code.constant("start", f"dense<{literal}> : {kind}")
        is_costly = term in self.steps and self.steps[term].op == "math.exp" and self.kept is None
        keeps = is_costly and step.element == self.kernel.result.element

        def combine(left: str, right: str) -> str:
            if (step.attribute, step.element) == ("arith.maximumf", "f32"):
                return larger(code, left, right)
            return code.value("total", f"{step.attribute} {left}, {right} : {kind}")

        def add(total: str, column: Index, valid: int) -> str:
            vector = self._value(term, column, valid, {})
            if keeps:
                self._store(vector, column, valid)
            if valid < lanes:
                picks = [lane if lane < valid else lanes for lane in range(lanes)]
                vector = code.shuffle(vector, start, kind, picks)
            return combine(total, vector)

        def turn(column: Index, sums: Values) -> Values:
            return [add(total, column + place * lanes, lanes) for place, total in enumerate(sums)]

        count = 1 if is_costly or self.length < _SUMS * lanes else _SUMS
        whole = self.length // (count * lanes) * (count * lanes)
        total = reduce(
            combine, code.carry("lane", (0, whole, count * lanes), [start] * count, kind, turn)
        )
        for lane, valid in self.kernel.vectors(self.length - whole):
            total = add(total, whole + lane, valid)
        self.kept = term if keeps else self.kept
        return code.across(total, combine, step.element)
