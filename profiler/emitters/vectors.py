"""Vector loads, conversions and arithmetic on words."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..core.elements import is_float
from ..core.sizes import Size
from .builder import Index, conversion, signless, zero_literal
from .loops import Loops, Values
from .words import Word


@dataclass(frozen=True)
class Buffer:
    """A binding, seen as a flat array."""

    name: str
    size: Size
    element: str

    @property
    def type(self) -> str:
        return f"memref<{self.size if isinstance(self.size, int) else '?'}x{self.element}>"


def vector_type(lanes: int, element: str) -> str:
    return f"vector<{lanes}x{element}>"


class Vectors(Loops):
    def __init__(self, input_type: str, vector_bytes: int) -> None:
        super().__init__()
        self.word = Word.of(input_type)
        self.lanes = vector_bytes // self.word.bytes
        self.register = vector_type(self.lanes, self.word.element)
        self.has_fma = vector_bytes >= 32
        """Whether it is sure to. Narrower vectors may be those of an x86 that has none."""

    def zeros(self, lanes: int, element: str) -> str:
        literal = f"dense<{zero_literal(element)}> : {vector_type(lanes, element)}"
        return self.constant("zeros", literal)

    def shuffle(self, left: str, right: str, source_type: str, picks: Sequence[int]) -> str:
        text = f"vector.shuffle {left}, {right} {list(picks)} : {source_type}, {source_type}"
        return self.value("v", text)

    def load(self, buffer: Buffer, at: Index, valid: int, lanes: int) -> str:
        """`valid` elements, then zeros up to `lanes`. Nothing past them is read."""
        if valid <= 0:
            return self.zeros(lanes, buffer.element)
        loaded_type = vector_type(valid, buffer.element)
        loaded = self.value(
            "v", f"vector.load {buffer.name}[{self.index(at)}] : {buffer.type}, {loaded_type}"
        )
        if valid == lanes:
            return loaded
        picks = [min(lane, valid) for lane in range(lanes)]
        return self.shuffle(loaded, self.zeros(valid, buffer.element), loaded_type, picks)

    def store(self, vector: str, buffer: Buffer, at: Index, valid: int, lanes: int) -> None:
        if valid < lanes:
            vector = self.shuffle(vector, vector, vector_type(lanes, buffer.element), range(valid))
        self.line(
            f"vector.store {vector}, {buffer.name}[{self.index(at)}] : "
            f"{buffer.type}, {vector_type(valid, buffer.element)}"
        )

    def prefetch(self, buffer: Buffer, at: Index, level: int) -> None:
        """Ask for a cache line. Addresses past the buffer are harmless."""
        self.line(
            f"memref.prefetch {buffer.name}[{self.index(at)}], read, locality<{4 - level}>, data "
            f": {buffer.type}"
        )

    def convert(self, vector: str, lanes: int, source: str, result: str) -> str:
        for op, element in conversion(source, result):
            vector = self.cast(op, vector, (lanes, signless(source)), (lanes, element))
            source = element
        return vector

    def spread(self, scalar: str, lanes: int, element: str) -> str:
        return self.value(
            "v", f"vector.broadcast {scalar} : {element} to {vector_type(lanes, element)}"
        )

    def words_along_k(self, buffer: Buffer, at: Index, valid: int, lanes: int) -> str:
        """`lanes` words made of `valid` elements that follow each other along K."""
        elements = lanes * self.word.depth
        return self._to_words(self.load(buffer, at, valid, elements), buffer.element, lanes)

    def words_across(self, buffer: Buffer, starts: Sequence[Index], valid: int, lanes: int) -> str:
        """One word for each of `valid` neighbours. `starts` has an address for each k in a word."""
        rows = [self.load(buffer, at, valid, lanes) for at in starts]
        if self.word.depth == 2:
            second = rows[1] if len(rows) == 2 else self.zeros(lanes, buffer.element)
            picks = [lane + half for lane in range(lanes) for half in (0, lanes)]
            rows = [self.shuffle(rows[0], second, vector_type(lanes, buffer.element), picks)]
        return self._to_words(rows[0], buffer.element, lanes)

    def splat(self, buffer: Buffer, at: Index) -> str:
        """One word in every lane."""
        return self.convert(
            self.broadcast(buffer, at), self.lanes, buffer.element, self.word.element
        )

    def broadcast(self, buffer: Buffer, at: Index) -> str:
        scalar = self.value("s", f"memref.load {buffer.name}[{self.index(at)}] : {buffer.type}")
        return self.spread(scalar, self.lanes, buffer.element)

    def multiply_add(self, left: str, right: str, total: str) -> str:
        if is_float(self.word.element):
            return self.value("sum", f"vector.fma {left}, {right}, {total} : {self.register}")
        if self.word.depth == 1:
            product = self.value("v", f"arith.muli {left}, {right} : {self.register}")
        else:
            product = self.pairwise_product(left, right)
        return self.add(total, product)

    def add(self, left: str, right: str) -> str:
        op = "addf" if is_float(self.word.element) else "addi"
        return self.value("sum", f"arith.{op} {left}, {right} : {self.register}")

    def across(self, vector: str, combine: Callable[[str, str], str], element: str = "") -> str:
        """All lanes combined, in every lane."""
        kind = vector_type(self.lanes, element or self.word.element)
        for bit in range(self.lanes.bit_length() - 1):
            picks = [lane ^ (1 << bit) for lane in range(self.lanes)]
            vector = combine(vector, self.shuffle(vector, vector, kind, picks))
        return vector

    def sums_of(self, vectors: Sequence[str]) -> str:
        """From a vector for each lane, the one whose lanes are their sums."""
        width = 1
        while len(vectors) > 1:
            halves = [
                [
                    lane + (self.lanes - width if lane & width else 0) + half
                    for lane in range(self.lanes)
                ]
                for half in (0, width)
            ]
            vectors = [
                self.add(*(self.shuffle(left, right, self.register, picks) for picks in halves))
                for left, right in zip(vectors[::2], vectors[1::2], strict=True)
            ]
            width *= 2
        return vectors[0]

    def first_lanes(self, count: Index) -> str:
        """A mask."""
        kind = vector_type(self.lanes, "i32")
        count_text = self.value("s", f"arith.index_cast {self.index(count)} : index to i32")
        counts = self.value("v", f"vector.broadcast {count_text} : i32 to {kind}")
        numbers = self.constant("lanes", f"dense<{list(range(self.lanes))}> : {kind}")
        return self.value("mask", f"arith.cmpi slt, {numbers}, {counts} : {kind}")

    def select(self, mask: str, chosen: str, otherwise: str) -> str:
        types = f"{vector_type(self.lanes, 'i1')}, {self.register}"
        return self.value("v", f"arith.select {mask}, {chosen}, {otherwise} : {types}")

    def operand(
        self, buffer: Buffer, element: str, at: Index, valid: int | None, mask: str | None = None
    ) -> str:
        """Lanes of a further operand, which are all the same without `valid`."""
        if valid is None:
            vector = self.broadcast(buffer, at)
        elif mask:
            kind, zeros = (
                vector_type(self.lanes, buffer.element),
                self.zeros(self.lanes, buffer.element),
            )
            types = f"{buffer.type}, {vector_type(self.lanes, 'i1')}, {kind} into {kind}"
            place = f"{buffer.name}[{self.index(at)}]"
            vector = self.value("v", f"vector.maskedload {place}, {mask}, {zeros} : {types}")
        else:
            vector = self.load(buffer, at, valid, self.lanes)
        if element == "i1":
            return self.cast("arith.trunci", vector, (self.lanes, "i8"), (self.lanes, "i1"))
        return vector

    def multiply_tile(
        self, left: Callable[[int], str], right: Sequence[str], sums: Values
    ) -> Values:
        """One step along K of a register tile, whose sums are row after row."""
        totals, updated = iter(sums), list[str]()
        for row in range(len(sums) // len(right)):
            word = left(row)
            updated += [self.multiply_add(word, words, next(totals)) for words in right]
        return updated

    def along_k(
        self,
        bounds: tuple[Index, Index],
        unrolling: int,
        sums: Values,
        step: Callable[[Index, Values], Values],
        each_turn: Callable[[Index], None] = lambda k: None,
        is_whole: bool = False,
    ) -> Values:
        """A loop of `unrolling` steps a turn. `is_whole` promises that no step is left over."""

        def turn(k: Index, sums: Values) -> Values:
            each_turn(k)
            for offset in range(unrolling):
                sums = step(k + offset, sums)
            return sums

        start, stop = bounds
        whole = stop
        if not is_whole or isinstance(stop - start, int):
            whole = start + self.divide(stop - start, unrolling) * unrolling
        sums = self.carry("k", (start, whole, unrolling), sums, self.register, turn)
        return self.carry("k", (whole, stop, 1), sums, self.register, step)

    def sum_lanes(self, vector: str) -> str:
        """A vector whose first lane is the sum of all lanes, added as a tree."""
        half = self.lanes // 2
        while half:
            picks = [half + lane if lane < half else -1 for lane in range(self.lanes)]
            vector = self.add(vector, self.shuffle(vector, vector, self.register, picks))
            half //= 2
        return vector

    def transpose_groups(self, rows: Sequence[str]) -> list[str]:
        """Transpose each square of `len(rows)` lanes, by shuffles that stay within 128 bits."""
        size = len(rows)
        halves = [
            [
                group + start + lane + source
                for group in range(0, self.lanes, size)
                for lane in range(size // 2)
                for source in (0, self.lanes)
            ]
            for start in (0, size // 2)
        ]
        for _ in range(size.bit_length() - 1):
            rows = [
                self.shuffle(rows[row], rows[row + size // 2], self.register, picks)
                for row in range(size // 2)
                for picks in halves
            ]
        return list(rows)

    def concatenate(self, parts: Sequence[str], lanes: int) -> str:
        """Join a power of two of vectors that have `lanes` words each."""
        while len(parts) > 1:
            part_type = vector_type(lanes, self.word.element)
            lanes *= 2
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [self.shuffle(left, right, part_type, range(lanes)) for left, right in pairs]
        return parts[0]

    def _to_words(self, vector: str, element: str, lanes: int) -> str:
        if self.word.depth == 1:
            return self.convert(vector, lanes, element, self.word.element)
        halves = self.convert(vector, 2 * lanes, element, "i16")
        return self.cast("vector.bitcast", halves, (2 * lanes, "i16"), (lanes, "i32"))

    def pairwise_product(self, left: str, right: str) -> str:
        # LLVM turns this sequence into one pmaddwd, or one vpdpwssd with VNNI. The bitcast
        # is LLVM's because IREE 3.14 loses the sign when it rewrites extsi of a vector.bitcast.
        count = 2 * self.lanes
        wide = vector_type(count, "i32")
        factors = [
            self.convert(
                self.cast("llvm.bitcast", words, (self.lanes, "i32"), (count, "i16")),
                count,
                "i16",
                "i32",
            )
            for words in (left, right)
        ]
        product = self.value("v", f"arith.muli {', '.join(factors)} : {wide}")
        even, odd = (self.shuffle(product, product, wide, range(i, count, 2)) for i in (0, 1))
        return self.add(even, odd)

    def cast(self, op: str, vector: str, source: tuple[int, str], result: tuple[int, str]) -> str:
        return self.value("v", f"{op} {vector} : {vector_type(*source)} to {vector_type(*result)}")
