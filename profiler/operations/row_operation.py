"""What the kinds that work a row at a time share. Their epilogue is all that they compute."""

import re
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

from ..core.errors import unknown
from ..core.sizes import Shape, count_of, crossed
from ..emitters import linalg
from ..emitters.builder import Function, Tensor
from ..emitters.epilogue import CONSTANT, REDUCE, Operands, elementwise, emit_step, identity_literal
from .base import Operand
from .fusing import Fusing
from .names import SHAPE_PATTERN, parse_sizes_of_name


@dataclass(frozen=True)
class RowOperation(Fusing):
    rows: int
    length: int
    element: str = "f32"

    default_suite = "bert"
    dynamic_fields: ClassVar[tuple[str, ...]] = ("rows",)

    def __post_init__(self) -> None:
        if self.element != "f32":
            raise unknown(f"type for {self.kind}", self.element, ["f32"])
        super().__post_init__()

    @classmethod
    def from_name(cls, kind: str, rest: str) -> Self | None:
        match = re.fullmatch(rf"({SHAPE_PATTERN})_([a-z0-9]+)", rest, re.ASCII)
        if not match:
            return None
        *leading, length = parse_sizes_of_name(match[1])
        return cls.sized(kind, rows=count_of(leading), length=length, element=match[2])

    @property
    def name(self) -> str:
        return f"{self.kind}_{crossed(self.result_shape)}_{self.element}"

    @property
    def result_shape(self) -> Shape:
        return self.size("rows"), self.length

    @property
    def result_dims(self) -> str:
        return "mn"

    @property
    def reduces_all_rows(self) -> bool:
        return False

    @property
    def inputs(self) -> list[Operand]:
        return [Operand("source", self.result_shape, self.element)]

    @property
    def outputs(self) -> list[Operand]:
        return [Operand("result", self.result_shape, self.element)]

    def in_linalg(self, function: Function, given: Operands) -> list[Tensor]:
        """Emit an op for each step, as a framework writes them."""
        dims = self.result_dims
        values = [(given.lhs, dims)]
        values += zip(given.fused, (each.dims for each in given.epilogue.operands), strict=True)
        for step in given.epilogue.steps:
            if step.op == REDUCE:
                total, kept = (
                    values[step.arguments[0]][0],
                    "" if self.reduces_all_rows else dims[:-1],
                )
                start = f"{identity_literal(step.attribute, step.element)} : {step.element}"
                for axis in reversed(range(len(kept), len(dims))):
                    total = linalg.reduce(
                        function, total, axis, step.attribute, function.constant("start", start)
                    )
                values.append((total, kept))
            elif step.op == CONSTANT:
                text = f"arith.constant dense<{step.attribute}> :"
                values.append((function.tensor("number", text, (), step.element), ""))
            else:
                taken = [values[index] for index in step.arguments]
                own = "".join(dim for dim in dims if any(dim in along for _, along in taken))
                inputs = [(t, [own.index(d) for d in along if d in own]) for t, along in taken]
                body = partial(emit_step, function, step, elements=[t.element for t, _ in taken])
                result = elementwise(function, inputs, self.shape_along(own), step.element, body)
                values.append((result, own))
        return [values[number][0] for number in (-1, *given.epilogue.further_results)]

    def with_types(self, text: str) -> Self:
        return replace(self, element=text)
