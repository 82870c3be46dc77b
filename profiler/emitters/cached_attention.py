"""The steps of attention over a cache, in plain linalg."""

from collections.abc import Sequence
from dataclasses import replace

from ..core.sizes import Size, highest
from . import linalg
from .builder import MINUS_INFINITY, Function, Index, Tensor, conversion, variable
from .epilogue import Epilogue, Fused, Step, converted, elementwise


def with_added_mask(epilogue: Epilogue) -> Epilogue:
    """Add a mask to the result of an epilogue that has steps and no operands."""
    steps = [
        replace(step, arguments=tuple(number and number + 1 for number in step.arguments))
        for step in epilogue.steps
    ]
    return Epilogue(
        (Fused("bmn", "f32"),), (*steps, Step("arith.addf", (len(steps) + 1, 1), "f32"))
    )


class CacheWriter:
    """Caches are [batch, head, position, depth], and new values [batch, position, head, depth]."""

    def __init__(self, function: Function, lengths: Tensor, new: Size, capacity: Size) -> None:
        self._function, self._lengths, self._new, self._capacity = function, lengths, new, capacity

    def turned(self, heads: Tensor, tables: Sequence[Tensor]) -> Tensor:
        function, (rows, half) = self._function, map(highest, tables[0].shape)

        def body(given: list[str]) -> str:
            batch, query, head, column = self._loops(4)
            row = self._clamped(self._start(given[1]) + query, 0, rows - 1)
            pair = self._indices("remui", column, half)
            cosine, sine = (self._read(table, row, pair) for table in tables)
            first, second = (self._read(heads, batch, query, head, pair + at) for at in (0, half))
            negated = function.value("t", f"arith.negf {second} : f32")
            other = self._if_less(column, half, negated, first)
            products = ((given[0], cosine), (other, sine))
            terms = (function.value("t", f"arith.mulf {x}, {y} : f32") for x, y in products)
            total = function.value("t", f"arith.addf {', '.join(terms)} : f32")
            return self._if_less(column, 2 * half, total, given[0])

        return elementwise(function, self._with_lengths(heads), heads.shape, "f32", body)

    def appended(self, cache: Tensor, new: Tensor) -> Tensor:
        function, element = self._function, cache.element

        def body(given: list[str]) -> str:
            batch, head, position, column = self._loops(4)
            query = position - self._start(given[1])
            value = self._read(new, batch, self._clamped(query, 0, self._new - 1), head, column)
            for op, _ in conversion("f32", element):
                value = function.value("t", f"{op} {value} : f32 to {element}")
            value = self._if_less(query, self._new, value, given[0], element)
            return self._if_less(query, 0, given[0], value, element)

        return elementwise(function, self._with_lengths(cache), cache.shape, element, body)

    def in_use(self, cache: Tensor) -> Tensor:
        """Lay a cache out as new values are, in f32, with zeros for whatever lies past its end."""
        function = self._function
        cache = linalg.transpose(function, converted(function, cache, "f32"), (0, 2, 1, 3))

        def body(given: list[str]) -> str:
            length = self._length(given[1])
            return self._if_less(self._loops(2)[1], length, given[0], function.zero("f32"))

        return elementwise(function, self._with_lengths(cache), cache.shape, "f32", body)

    def mask(self, window: int) -> Tensor:
        """Return what is added to the scores, as [batch, query, key]."""
        function = self._function

        def body(given: list[str]) -> str:
            _, query, key = self._loops(3)
            place = self._start(given[0]) + query
            hidden = function.constant("lowest", f"{MINUS_INFINITY} : f32")
            stop = self._indices("minsi", place + 1, self._length(given[0]))
            bias = self._if_less(key, stop, function.zero("f32"), hidden)
            return self._if_less(place - window, key, bias, hidden) if window else bias

        shape = (*self._lengths.shape, self._new, self._capacity)
        return elementwise(function, [(self._lengths, [0])], shape, "f32", body)

    def _with_lengths(self, tensor: Tensor) -> list[tuple[Tensor, Sequence[int]]]:
        return [(tensor, range(4)), (self._lengths, [0])]

    def _loops(self, count: int) -> list[Index]:
        texts = (f"linalg.index {loop} : index" for loop in range(count))
        return [variable(self._function.value("at", text)) for text in texts]

    def _length(self, given: str) -> Index:
        length = variable(self._function.value("i", f"arith.index_cast {given} : i32 to index"))
        return self._clamped(length, 1, self._capacity)

    def _start(self, length: str) -> Index:
        return self._indices("maxsi", self._length(length) - self._new, 0)

    def _clamped(self, index: Index, low: Index, high: Index) -> Index:
        return self._indices("minsi", self._indices("maxsi", index, low), high)

    def _indices(self, op: str, left: Index, right: Index) -> Index:
        operands = ", ".join(map(self._function.index, (left, right)))
        return variable(self._function.value("i", f"arith.{op} {operands} : index"))

    def _read(self, tensor: Tensor, *indices: Index) -> str:
        place = ", ".join(map(self._function.index, indices))
        return self._function.value("t", f"tensor.extract {tensor.name}[{place}] : {tensor.type}")

    def _if_less(self, left: Index, right: Index, less: str, other: str, kind: str = "f32") -> str:
        function, operands = self._function, ", ".join(map(self._function.index, (left, right)))
        is_less = function.value("less", f"arith.cmpi slt, {operands} : index")
        return function.value("t", f"arith.select {is_less}, {less}, {other} : {kind}")
