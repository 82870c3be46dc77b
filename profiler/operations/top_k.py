"""The places of each row's largest elements, which IREE finds by sorting the whole row."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..core.arrays import Array
from ..core.errors import ProfilerError
from ..core.sizes import Shape, crossed, lowest
from ..emitters import linalg
from ..emitters.builder import MINUS_INFINITY, Function, Index, Tensor
from ..emitters.epilogue import Operands
from .base import Operand
from .cases import Case
from .names import RANGE_PATTERN, SIZE_PATTERN, parse_sizes_of_name
from .sequential import Sequential

_NAME = re.compile(f"({RANGE_PATTERN}x{RANGE_PATTERN})_f32_top({SIZE_PATTERN})")


@dataclass(frozen=True)
class TopK(Sequential):
    """The largest comes first, and of equal ones the earliest. A row has at least `count`."""

    rows: int
    length: int
    count: int

    kinds = ("top_k",)
    dynamic_fields = ("rows", "length")
    example = "top_k_1x8400_f32_top300: the rows, their length, the type, and how many are taken"

    @classmethod
    def from_name(cls, kind: str, rest: str) -> "TopK | None":
        if not (match := _NAME.fullmatch(rest)):
            return None
        rows, length = parse_sizes_of_name(match[1])
        operation = cls.sized(kind, rows=rows, length=length, count=int(match[2]))
        if operation.count > operation.length:
            raise ProfilerError(f"{operation.name} takes more elements than a row has.")
        return operation

    @classmethod
    def of_operands(cls, kind: str, form: Sequence[str], shapes: Sequence[Shape]) -> "TopK":
        return cls.sized(kind, rows=shapes[0][0], length=shapes[0][1], count=int(form[0]))

    @property
    def name(self) -> str:
        return f"{self.kind}_{crossed(map(self.size, self.dynamic_fields))}_f32_top{self.count}"

    @property
    def inputs(self) -> list[Operand]:
        return [Operand("source", (self.size("rows"), self.size("length")), "f32")]

    @property
    def outputs(self) -> list[Operand]:
        return [Operand("places", (self.size("rows"), self.count), "i32")]

    @property
    def flops(self) -> int:
        return self.rows * self.length

    def reference(self, arrays: Sequence[Array]) -> list[Array]:
        """A row that is too short gets zeros, though a model refuses such a call."""
        order = np.argsort(-arrays[0], kind="stable")[:, : self.count].astype(np.int32)
        return [np.pad(order, ((0, 0), (0, self.count - order.shape[1])))]

    def sample_arguments(self) -> list[Array]:
        """They are coarse enough to tie."""
        return [np.round(super().sample_arguments()[0], 3)]

    def cases_in_range(self) -> list[Case]:
        cases = self.separate_cases({"rows": 2, "length": self.count + 1000})
        return [case for case in cases if case.inputs[0].shape[1] >= self.count]

    def spread_sizes(self, count: int = 5) -> list[dict[str, int]]:
        """No row is shorter than what is taken from it."""
        least = max(self.count, lowest(self.size("length")))
        return [
            {name: max(size, least) if name == "length" else size for name, size in sizes.items()}
            for sizes in super().spread_sizes(count)
        ]

    def in_linalg(self, function: Function, given: Operands) -> list[Tensor]:
        """Each trip takes one of every row. Places are negated, so that the first is the greatest,
        and one that is taken is minus infinity."""
        source, lowest = given.lhs, function.constant("lowest", f"{MINUS_INFINITY} : f32")
        none = function.filled(source.shape, "f32", lowest).name

        def where_equal(left: str, right: str, chosen: str, otherwise: str) -> Tensor:
            mask = function.value("equal", f"arith.cmpf oeq, {left}, {right} : {source.type}")
            return replace(source, name=linalg.select(function, source, mask, chosen, otherwise))

        def greatest(x: Tensor) -> tuple[Tensor, str]:
            peaks = linalg.reduce(function, x, 1, "arith.maximumf", lowest)
            return peaks, linalg.gather(function, peaks, source.shape, "m, n", "m").name

        def negated(x: Tensor) -> Tensor:
            return function.tensor("negated", f"arith.negf {x.name} :", x.shape, "f32")

        def trip(number: Index, carried: Sequence[Tensor]) -> list[str]:
            places = carried[0].name
            _, peak = greatest(where_equal(places, none, none, source.name))
            first, spread = greatest(where_equal(source.name, peak, places, none))
            cast = f"arith.fptosi {negated(first).name} : {first.type} to"
            found = function.tensor("found", cast, first.shape, "i32")
            column = linalg.reshape(function, found, (source.shape[0], 1))
            result = linalg.insert(function, column, carried[1], (0, number), (1, 1))
            return [where_equal(places, spread, none, places).name, result.name]

        numbers = negated(linalg.iota(function, source.shape[1], "f32"))
        places = linalg.gather(function, numbers, source.shape, "m, n", "n")
        firsts = [places, function.zeros(self.outputs[0].shape, "i32")]
        return linalg.carrying_loop(function, self.count, firsts, trip)[1:]
