"""A recurrent layer in plain linalg: a loop of products and gates for each direction."""

from collections.abc import Sequence
from dataclasses import replace

from ..core.sizes import Size
from . import linalg
from .builder import Function, Index, Tensor
from .cells import Cells


class PlainRecurrence:
    """Emits ops on matrices that have a row for each sequence and a column for each unit."""

    def __init__(self, function: Function, batch: Size, hidden: int) -> None:
        self._function = function
        self._zeros = function.zeros((batch, hidden), "f32")
        self.cells = Cells(self._apply, self._number)

    def _apply(self, op: str, *operands: str) -> str:
        return self._function.value("gate", f"{op} {', '.join(operands)} : {self._zeros.type}")

    def _number(self, number: float) -> str:
        scalar = self._function.constant("number", f"{number:.1f} : f32")
        return self._function.filled(self._zeros.shape, "f32", scalar).name

    def _window(self, start: Sequence[Index], sizes: Sequence[Size]) -> str:
        return linalg.window_text(self._function, start, sizes, [1] * len(sizes))

    def part(self, source: Tensor, start: Sequence[Index], sizes: Sequence[Size]) -> Tensor:
        """Slice out a matrix, whose axes are those of `sizes` that are not given as 0."""
        window = self._window(start, [size or 1 for size in sizes])
        text = f"tensor.extract_slice {source.name}{window} : {source.type} to"
        return self._function.tensor("part", text, [size for size in sizes if size], "f32")

    def put(
        self, matrix: str, whole: Tensor, start: Sequence[Index], sizes: Sequence[Size]
    ) -> Tensor:
        window = self._window(start, [size or 1 for size in sizes])
        text = f"tensor.insert_slice {matrix} into {whole.name}{window} : {self._zeros.type} into"
        return self._function.tensor("put", text, whole.shape, "f32")

    def product(self, state: str, weights: Tensor) -> str:
        zeros = self._function.zeros(self._zeros.shape, "f32")
        operands = replace(zeros, name=state), weights, zeros
        return linalg.contraction(self._function, "mnk", ["mk", "nk", "mn"], operands, ()).name

    def spread(self, vector: Tensor, along: str) -> Tensor:
        """Broadcast a vector that runs along the rows, m, or the columns, n."""
        return linalg.gather(self._function, vector, self._zeros.shape, "m, n", along)

    def while_running(
        self, lengths: Tensor, time: Index, new: Sequence[str], old: Sequence[str]
    ) -> list[str]:
        """Return the output and the states. Past its length a sequence gives zeros, and rests."""
        function, ends = self._function, self.spread(lengths, "m")
        scalar = function.value("time", f"arith.index_cast {function.index(time)} : index to i32")
        now = function.filled(ends.shape, "i32", scalar)
        runs = function.value("runs", f"arith.cmpi slt, {now.name}, {ends.name} : {ends.type}")
        pairs = zip([new[0], *new], [self._number(0), *old], strict=True)
        return [linalg.select(function, self._zeros, runs, *pair) for pair in pairs]
