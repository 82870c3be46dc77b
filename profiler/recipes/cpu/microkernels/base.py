"""A micro-kernel updates a register tile of accumulators with one step along K.

A step takes a *word* of each row and of each column: as many neighbours along K as fill a lane.
Words have the accumulators' type in the IR, whatever they hold.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from ....core.elements import BYTES
from ....core.target import Target
from ....emitters.builder import Index, signless
from ....emitters.loops import Range, Values
from ....emitters.vectors import Buffer, Vectors

# A micro-kernel serves products by their input type, and also these two kinds.
QUANTIZED = "quantized"  # Operands of 8 bits, which the recipe converts to the signs in `types`.
NIBBLES = "nibbles"  # Unsigned weights of 4 bits, as lhs, times signed bytes.

Rows = Callable[[Index], Sequence[Buffer]]
"""Maps a step along K to the address of each row's word."""
Columns = Callable[[Index], Values]
"""Loads the vectors that hold the columns' words for a step along K."""


@dataclass(frozen=True)
class ShortWord(Buffer):
    """Only the first `valid` elements of this word are its row's, and the others count as 0."""

    valid: int = 0


class MicroKernel:
    name: ClassVar[str]
    help: ClassVar[str]
    serves: ClassVar[tuple[str, ...]]
    types: ClassVar[tuple[str, str, str]]
    """The element types of lhs, rhs and the accumulators. Narrower inputs are widened to these."""
    features: ClassVar[Mapping[int, str]] = {}
    """The CPU feature that it needs for each width of vector, in bytes. Portable code has none."""
    spare_registers: ClassVar[int] = 2
    """The registers that it needs besides the accumulators and one step of rhs."""
    rate: ClassVar[float] = 1
    """How many steps it does in the time that FMAs take for one."""

    def __init__(self, target: Target, knob: str) -> None:
        """`knob` is what a config says to get it, which is nothing for the default."""
        self.target, self.knob = target, knob
        self.lhs, self.rhs, self.accumulator = self.types
        self.code = Vectors(self.accumulator, target.vector_bytes, target.features)
        self.bits = 8 * target.vector_bytes
        self.word_bytes = BYTES[self.accumulator]
        self.depth = self.word_bytes // BYTES[self.rhs]

    def on_threads(self, threads: int) -> Self:
        return type(self)(replace(self.target, threads=threads), self.knob)

    @classmethod
    def runs_on(cls, target: Target) -> bool:
        return not cls.features or cls.features.get(target.vector_bytes) in target.features

    def multiply_add(self, lhs: str, rhs: str, total: str) -> str:
        """Add the dot product of the two words in each lane to that lane of `total`."""
        return self.code.multiply_add(lhs, rhs, total)

    def scaled(self, total: str, factor: int) -> str:
        """Turn an accumulator of products with nibbles into i32 sums, times `factor`."""
        return self.code.op("arith.muli", total, self.code.repeated(factor))

    def update(
        self, lhs: Iterable[str], rhs: Sequence[str], tile: Values, *, is_swapped: bool = False
    ) -> Values:
        """Do one step. `tile` is in row-major order, and `lhs` may load each row when it is due."""
        totals = iter(tile)
        pairs = ((y, x) if is_swapped else (x, y) for x in lhs for y in rhs)
        return [self.multiply_add(*pair, next(totals)) for pair in pairs]

    def accumulate(
        self,
        steps: Range,
        lhs: Rows,
        rhs: Columns,
        tile: Values,
        unrolling: int = 1,
        prefetch: Callable[[Index], None] = lambda k: None,
        is_whole: bool = False,
    ) -> Values:
        """Do a range of steps, in a loop that is unrolled as `Vectors.unrolled` describes."""

        def step(k: Index, tile: Values) -> Values:
            return self.update(map(self.broadcast, lhs(k)), rhs(k), tile)

        return self.code.unrolled(steps, unrolling, tile, step, prefetch, is_whole)

    def broadcast(self, source: Buffer) -> str:
        """Load one word of lhs into every lane."""
        code = self.code
        if self.depth == 1 or source.element == self.accumulator:
            return code.convert(code.broadcast(source), source.element, self.accumulator)
        valid = source.valid if isinstance(source, ShortWord) else self.depth
        elements, kind = code.load(source, valid, self.depth), self.accumulator
        cast = f"llvm.bitcast {elements} : {code.type_of(source.element, self.depth)} to {kind}"
        return code.spread(code.value("s", cast), code.lanes, kind)

    def words(self, source: Buffer, valid: int | None = None, lanes: int = 0) -> str:
        """Load `lanes` words from `valid` elements that follow each other along K."""
        lanes = lanes or self.code.lanes
        return self._words(self.code.load(source, valid, lanes * self.depth), source.element, lanes)

    def words_across(self, steps: Sequence[Buffer], valid: int, lanes: int = 0) -> str:
        """Load a word for each of `valid` neighbours, from an address for each of its elements."""
        rows = [self.code.load(each, valid, lanes) for each in steps]
        return self.interleaved(rows, steps[0].element, lanes)

    def interleaved(self, rows: Sequence[str], element: str, lanes: int = 0) -> str:
        """Make a word of each lane of these vectors, which follow each other along K."""
        code, lanes = self.code, lanes or self.code.lanes
        rows = [*rows, *[code.zeros(lanes, element)] * (self.depth - len(rows))]
        return self._words(code.interleave(rows, element, lanes), element, lanes)

    def _words(self, vector: str, element: str, lanes: int) -> str:
        vector = self.code.convert(vector, element, signless(self.rhs), lanes * self.depth)
        return self.code.reinterpret(vector, self.rhs, self.accumulator, lanes)


class DotProduct(MicroKernel):
    """One of LLVM's intrinsics does the step. It takes the accumulator, lhs and rhs."""

    intrinsic: ClassVar[str]
    """`{}` stands for the bits in a vector."""

    def multiply_add(self, lhs: str, rhs: str, total: str) -> str:
        return self.call(self.intrinsic.format(self.bits), lhs, rhs, total)

    def call(self, intrinsic: str, lhs: str, rhs: str, total: str) -> str:
        operands = (total, self.accumulator), (lhs, self.lhs), (rhs, self.rhs)
        return self.code.intrinsic(intrinsic, self.accumulator, *operands)
