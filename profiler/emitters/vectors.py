"""Vector loads, stores, conversions and arithmetic."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

from ..core.arithmetic import ceil_div
from ..core.elements import BYTES, is_float
from ..core.sizes import Size
from .builder import Index, conversion, signless, variable
from .loops import Loops, Values

CACHE_LINE_BYTES = 64
_SUM_BLOCK = 32


@dataclass(frozen=True)
class Buffer:
    """A pointer into a binding, which is seen as a flat array. Adding an index moves it."""

    name: str
    size: Size
    element: str
    start: Index = 0

    def __add__(self, offset: Index) -> Self:
        return replace(self, start=self.start + offset)

    @property
    def type(self) -> str:
        return f"memref<{self.size if isinstance(self.size, int) else '?'}x{self.element}>"

    @property
    def line_length(self) -> int:
        """The number of elements in a cache line."""
        return CACHE_LINE_BYTES // BYTES[self.element]


def vector_type(lanes: int, element: str) -> str:
    return f"vector<{lanes}x{element}>"


class Vectors(Loops):
    """Where `lanes` or `element` is left out, a method works on a whole register of `lane_type`."""

    def __init__(self, lane_type: str, vector_bytes: int, features: Container[str] = ()) -> None:
        super().__init__()
        self.lane_type, self.features = lane_type, features
        self.lanes = vector_bytes // BYTES[lane_type]
        self.register = vector_type(self.lanes, lane_type)
        # A target with narrower vectors may be an x86 that has no FMA.
        self.has_fma = vector_bytes >= 32

    @contextmanager
    def in_lanes_of(self, element: str) -> Iterator[None]:
        """Work on another type of the same width for a while."""
        before = self.lane_type, self.register
        self.lane_type, self.register = element, vector_type(self.lanes, element)
        yield
        self.lane_type, self.register = before

    def type_of(self, element: str = "", lanes: int = 0) -> str:
        return vector_type(lanes or self.lanes, element or self.lane_type)

    def op(self, name: str, *operands: str, element: str = "", lanes: int = 0) -> str:
        """Emit an op whose operands and result have one type."""
        return self.value("v", f"{name} {', '.join(operands)} : {self.type_of(element, lanes)}")

    def repeated(self, number: float, element: str = "", lanes: int = 0) -> str:
        """Return a constant that has `number` in every lane."""
        literal = f"{number:.9e}" if is_float(element or self.lane_type) else int(number)
        return self.constant("number", f"dense<{literal}> : {self.type_of(element, lanes)}")

    def zeros(self, lanes: int = 0, element: str = "") -> str:
        return self.repeated(0, element, lanes)

    def shuffle(self, left: str, right: str, source_type: str, picks: Sequence[int]) -> str:
        text = f"vector.shuffle {left}, {right} {list(picks)} : {source_type}, {source_type}"
        return self.value("v", text)

    def _place(self, buffer: Buffer) -> str:
        return f"{buffer.name}[{self.index(buffer.start)}]"

    def either(self, comparison: tuple[Index, Index], less: Buffer, otherwise: Buffer) -> str:
        """Choose between two bindings, of which the second has a dynamic size."""
        cast = self.value("memory", f"memref.cast {less.name} : {less.type} to {otherwise.type}")
        choice = f"{self.is_less(*comparison)}, {cast}, {otherwise.name} : {otherwise.type}"
        return self.value("memory", f"arith.select {choice}")

    def load(self, source: Buffer, valid: int | None = None, lanes: int = 0) -> str:
        """Load `valid` elements, followed by zeros up to `lanes`. Nothing past them is read."""
        lanes = lanes or self.lanes
        valid = lanes if valid is None else valid
        if valid <= 0:
            return self.zeros(lanes, source.element)
        kind = vector_type(valid, source.element)
        loaded = self.value("v", f"vector.load {self._place(source)} : {source.type}, {kind}")
        if valid == lanes:
            return loaded
        picks = [min(lane, valid) for lane in range(lanes)]
        return self.shuffle(loaded, self.zeros(valid, source.element), kind, picks)

    def store(self, vector: str, to: Buffer, valid: int = 0, lanes: int = 0) -> None:
        """Store the first `valid` of the vector's `lanes`."""
        lanes = lanes or self.lanes
        valid = valid or lanes
        if valid < lanes:
            vector = self.shuffle(vector, vector, vector_type(lanes, to.element), range(valid))
        kind = vector_type(valid, to.element)
        self.line(f"vector.store {vector}, {self._place(to)} : {to.type}, {kind}")

    def store_where(self, mask: str, vector: str, to: Buffer) -> None:
        types = f"{to.type}, {self.type_of('i1')}, {self.type_of(to.element)}"
        self.line(f"vector.maskedstore {self._place(to)}, {mask}, {vector} : {types}")

    def broadcast(self, source: Buffer) -> str:
        """Load one element into every lane."""
        scalar = self.value("s", f"memref.load {self._place(source)} : {source.type}")
        return self.spread(scalar, self.lanes, source.element)

    def load_index(self, source: Buffer) -> Index:
        scalar = self.value("s", f"memref.load {self._place(source)} : {source.type}")
        return variable(self.value("i", f"arith.index_cast {scalar} : {source.element} to index"))

    def spread_index(self, index: Index) -> str:
        """Return a vector of i32 that has the index in every lane."""
        scalar = self.value("s", f"arith.index_cast {self.index(index)} : index to i32")
        return self.spread(scalar, self.lanes, "i32")

    def operand(
        self, source: Buffer, element: str, valid: int | None, mask: str | None = None
    ) -> str:
        """Load an epilogue's operand. Without `valid`, every lane gets the same element."""
        if valid is None:
            vector = self.broadcast(source)
        elif mask:
            kind = self.type_of(source.element)
            operands = f"{self._place(source)}, {mask}, {self.zeros(element=source.element)}"
            types = f"{source.type}, {self.type_of('i1')}, {kind} into {kind}"
            vector = self.value("v", f"vector.maskedload {operands} : {types}")
        else:
            vector = self.load(source, valid)
        if element == "i1":
            return self.cast("arith.trunci", vector, (self.lanes, "i8"), (self.lanes, "i1"))
        return vector

    def prefetch(self, source: Buffer, level: int, count: int = 1) -> None:
        """Ask for the cache lines of `count` elements. Addresses past the buffer are harmless."""
        for offset in range(0, count, source.line_length):
            hints = f"read, locality<{4 - level}>, data"
            self.line(f"memref.prefetch {self._place(source + offset)}, {hints} : {source.type}")

    def convert(self, vector: str, source: str, result: str, lanes: int = 0) -> str:
        lanes = lanes or self.lanes
        if (source, result) == ("f32", "bf16"):
            return self.rounded_to_bf16(vector, lanes)
        for op, element in conversion(source, result):
            vector = self.cast(op, vector, (lanes, signless(source)), (lanes, element))
            source = element
        return vector

    def rounded_to_bf16(self, vector: str, lanes: int = 0) -> str:
        """IREE takes seven instructions. AVX-512 BF16 takes one, which flushes denormals to 0."""
        lanes = lanes or self.lanes
        if "avx512_bf16" not in self.features or lanes not in (8, 16):
            return self.cast("arith.truncf", vector, (lanes, "f32"), (lanes, "bf16"))
        call = f'llvm.call_intrinsic "llvm.x86.avx512bf16.cvtneps2bf16.{32 * lanes}"({vector})'
        types = f"({vector_type(lanes, 'f32')}) -> {vector_type(lanes, 'bf16')}"
        return self.value("v", f"{call} : {types}")

    def cast(self, op: str, vector: str, source: tuple[int, str], result: tuple[int, str]) -> str:
        return self.value("v", f"{op} {vector} : {vector_type(*source)} to {vector_type(*result)}")

    def reinterpret(self, vector: str, source: str, result: str, lanes: int = 0) -> str:
        """View the bits that fill `lanes` lanes as elements of another type."""
        if signless(source) == signless(result):
            return vector
        size = (lanes or self.lanes) * BYTES[self.lane_type]
        types = [(size // BYTES[element], signless(element)) for element in (source, result)]
        # IREE 3.14 loses the sign when it rewrites extsi of a vector.bitcast, so this is LLVM's.
        return self.cast("llvm.bitcast", vector, *types)

    def intrinsic(self, name: str, result: str, *operands: tuple[str, str]) -> str:
        """Call one of LLVM's intrinsics on whole registers. Each operand is paired with the
        element type that the intrinsic reads it as, and `result` is the type that it returns."""

        def register_of(element: str) -> str:
            lanes = self.lanes * BYTES[self.lane_type] // BYTES[element]
            return vector_type(lanes, signless(element))

        values = ", ".join(self.reinterpret(v, self.lane_type, element) for v, element in operands)
        types = ", ".join(register_of(element) for _, element in operands)
        signature = f"({types}) -> {register_of(result)}"
        return self.value("v", f'llvm.call_intrinsic "{name}"({values}) : {signature}')

    def spread(self, scalar: str, lanes: int, element: str) -> str:
        kind = vector_type(lanes, element)
        return self.value("v", f"vector.broadcast {scalar} : {element} to {kind}")

    def multiply_add(self, left: str, right: str, total: str) -> str:
        if is_float(self.lane_type):
            return self.op("vector.fma", left, right, total)
        return self.add(total, self.op("arith.muli", left, right))

    def add(self, left: str, right: str) -> str:
        return self.op("arith.addf" if is_float(self.lane_type) else "arith.addi", left, right)

    def bits(self, words: str, shift: int, mask: int) -> str:
        """Extract a bit field from each i32."""
        shifted = self.op("arith.shrui", words, self.repeated(shift, "i32"), element="i32")
        return self.op("arith.andi", shifted, self.repeated(mask, "i32"), element="i32")

    def reduce_lanes(
        self, vector: str, combine: Callable[[str, str], str], element: str = ""
    ) -> str:
        """Combine all lanes, and leave the result in every lane."""
        for bit in range(self.lanes.bit_length() - 1):
            picks = [lane ^ (1 << bit) for lane in range(self.lanes)]
            vector = combine(vector, self.shuffle(vector, vector, self.type_of(element), picks))
        return vector

    def sum_lanes(self, vector: str) -> str:
        """Add all lanes as a tree, and leave the sum in the first."""
        half = self.lanes // 2
        while half:
            picks = [half + lane if lane < half else -1 for lane in range(self.lanes)]
            vector = self.add(vector, self.shuffle(vector, vector, self.register, picks))
            half //= 2
        return vector

    def reduced_each(self, vectors: Sequence[str], combine: Callable[[str, str], str]) -> str:
        """Return the vector whose nth lane combines all lanes of the nth of `vectors`."""
        if (half := len(vectors) // 2) == 0:
            return vectors[0]
        halves = (self.reduced_each(part, combine) for part in (vectors[:half], vectors[half:]))
        return combine(*self.paired_lanes(next(halves), next(halves), half))

    def paired_lanes(self, left: str, right: str, width: int) -> list[str]:
        """Shuffle for one level of `reduced_each`, whose sides each stand for `width` vectors."""
        firsts = [i + (self.lanes - width if i & width else 0) for i in range(self.lanes)]
        halves = firsts, [lane + width for lane in firsts]
        return [self.shuffle(left, right, self.register, picks) for picks in halves]

    def first_lanes(self, count: Index) -> str:
        """Return a mask of the first `count` lanes."""
        kind, counts = self.type_of("i32"), self.spread_index(count)
        numbers = self.constant("lanes", f"dense<{list(range(self.lanes))}> : {kind}")
        return self.value("mask", f"arith.cmpi slt, {numbers}, {counts} : {kind}")

    def index_in_first_lane(self, words: str) -> Index:
        word = self.value("s", f"vector.extract {words}[0] : i32 from {self.type_of('i32')}")
        return variable(self.value("i", f"arith.index_cast {word} : i32 to index"))

    def bits_of(self, mask: str) -> Index:
        """Return a number that is above 0 if any lane of the mask is set."""
        word = f"i{self.lanes}"
        bits = self.value("bits", f"llvm.bitcast {mask} : {self.type_of('i1')} to {word}")
        return variable(self.value("bits", f"arith.index_castui {bits} : {word} to index"))

    def select(self, mask: str, chosen: str, otherwise: str) -> str:
        types = f"{self.type_of('i1')}, {self.register}"
        return self.value("v", f"arith.select {mask}, {chosen}, {otherwise} : {types}")

    def split(self, width: int) -> list[tuple[int, int]]:
        """Cut `width` columns into vectors. Each is its first column and its count of lanes."""
        return [(lane, min(self.lanes, width - lane)) for lane in range(0, width, self.lanes)]

    def each_vector(self, width: int, emit: Callable[[Index, int], None], lanes: int = 0) -> None:
        """Loop over what `split` would list."""
        lanes = lanes or self.lanes
        whole = width // lanes * lanes
        if whole:
            with self.loop("lane", 0, whole, lanes) as first:
                emit(first, lanes)
        if whole < width:
            emit(whole, width - whole)

    def unrolled(
        self,
        bounds: tuple[Index, Index],
        unrolling: int,
        values: Values,
        step: Callable[[Index, Values], Values],
        each_iteration: Callable[[Index], None] = lambda k: None,
        is_whole: bool = False,
    ) -> Values:
        """Emit a loop of `unrolling` steps at a time. `is_whole` promises no remainder."""

        def iteration(k: Index, values: Values) -> Values:
            each_iteration(k)
            for offset in range(unrolling):
                values = step(k + offset, values)
            return values

        start, stop = bounds
        whole = stop
        if not is_whole or isinstance(stop - start, int):
            whole = start + self.divide(stop - start, unrolling) * unrolling
        values = self.carry("k", (start, whole, unrolling), values, self.register, iteration)
        return self.carry("k", (whole, stop, 1), values, self.register, step)

    def summed(
        self,
        hint: str,
        bounds: tuple[Index, Index, int],
        most: int,
        totals: Values,
        step: Callable[[Index, Values], Values],
    ) -> Values:
        """Emit a loop of at `most` so many steps, which add to `totals`. A long one is summed in
        blocks, and blocks of blocks, so that its rounding error does not grow with it."""

        def in_blocks(start: Index, stop: Index, most: int, totals: Values) -> Values:
            if most <= 2 * _SUM_BLOCK:
                return self.carry(hint, (start, stop, bounds[2]), totals, self.register, step)
            inner = max(_SUM_BLOCK, ceil_div(most, _SUM_BLOCK))

            def block(first: Index, totals: Values) -> Values:
                last = self.minimum(first + inner * bounds[2], stop)
                sums = in_blocks(first, last, inner, [self.zeros()] * len(totals))
                return list(map(self.add, totals, sums))

            blocks = start, stop, inner * bounds[2]
            return self.carry("block", blocks, totals, self.register, block)

        return in_blocks(*bounds[:2], most, totals)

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
        """Join vectors of `lanes` lanes each. Their number is a power of two."""
        while len(parts) > 1:
            part_type = self.type_of(lanes=lanes)
            lanes *= 2
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [self.shuffle(left, right, part_type, range(lanes)) for left, right in pairs]
        return parts[0]

    def interleave(self, rows: Sequence[str], element: str, lanes: int) -> str:
        """Take one element of each row in turn. Their number is a power of two."""
        if len(rows) == 1:
            return rows[0]
        even, odd = (self.interleave(rows[first::2], element, lanes) for first in (0, 1))
        lanes *= len(rows) // 2
        picks = [lane + half for lane in range(lanes) for half in (0, lanes)]
        return self.shuffle(even, odd, vector_type(lanes, element), picks)
