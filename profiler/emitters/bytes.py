"""Sums of products of 8-bit integers, by the best instruction that a target has. All are exact."""

from dataclasses import dataclass
from functools import reduce

from ..core.elements import BYTES, is_float
from ..core.target import Target
from .builder import Index
from .vectors import Buffer, Vectors, vector_type


@dataclass(frozen=True)
class ByteInstructions:
    """LLVM's intrinsics. One that is left out is spelled out in plain vector ops."""

    name: str
    depth: int
    """How many products go into each lane at once: four of bytes, or two of 16-bit integers."""
    dot: str = ""
    is_mixed: bool = True
    """Whether the first of `dot`'s bytes are unsigned. The others are always signed."""
    byte_pairs: str = ""
    """Adds pairs of products of bytes in 16 bits. That saturates unless one side is nibbles."""


def byte_instructions(target: Target) -> ByteInstructions:
    features, bits = set(target.features), 8 * target.vector_bytes
    if (bits, True) in ((512, "avx512_vnni" in features), (256, "avx_vnni" in features)):
        return ByteInstructions("vpdpbusd", 4, f"llvm.x86.avx512.vpdpbusd.{bits}")
    if "asimddp" in features:
        return ByteInstructions("sdot", 4, "llvm.aarch64.neon.sdot", is_mixed=False)
    names = {
        512: ("llvm.x86.avx512.pmaddw.d.512", "llvm.x86.avx512.pmaddubs.w.512"),
        256: ("llvm.x86.avx2.pmadd.wd", "llvm.x86.avx2.pmadd.ub.sw"),
    }
    dot, byte_pairs = names.get(bits, ("", ""))
    return ByteInstructions("vpmaddwd" if dot else "mla", 2, dot, byte_pairs=byte_pairs)


NIBBLE_STEPS = 8
"""So many calls of `add_nibbles` cannot overflow 16 bits: 8 × 2 × 15 × 128 is under 2**15."""


class ByteVectors(Vectors):
    """Its words are i32, which hold four bytes or two 16-bit integers."""

    def __init__(self, target: Target) -> None:
        super().__init__("i32", target.vector_bytes)
        self.instructions = byte_instructions(target)

    def on(self, op: str, kind: str, *operands: str) -> str:
        return self.value("v", f"{op} {', '.join(operands)} : {kind}")

    def repeated(self, number: int, element: str = "i32", lanes: int = 0) -> str:
        return self.constant(
            "number", f"dense<{number}> : {vector_type(lanes or self.lanes, element)}"
        )

    def word_at(self, buffer: Buffer, at: Index) -> str:
        """The four bytes that start there, in every lane."""
        count = 4 // BYTES[buffer.element]
        loaded = self.load(buffer, at, count, count)
        word = self.value(
            "s", f"llvm.bitcast {loaded} : {vector_type(count, buffer.element)} to i32"
        )
        return self.value("v", f"vector.broadcast {word} : i32 to {self.register}")

    def words_at(self, buffer: Buffer, at: Index, depth: int = 4) -> str:
        """From `depth` signed bytes for each lane."""
        count, element = depth * self.lanes, f"i{32 // depth}"
        return self.as_words(
            self.convert(self.load(buffer, at, count, count), count, "i8", element), element
        )

    def as_words(self, vector: str, element: str) -> str:
        return self.cast("llvm.bitcast", vector, self._parts(element), (self.lanes, "i32"))

    def add_dot(self, total: str, left: str, right: str) -> str:
        """Of words that are `instructions.depth` deep."""
        own = self.instructions
        if own.depth == 2:
            return self.add(total, self._pairs(left, right))
        if not own.dot:
            return self.add(total, self._quads(left, right, is_mixed=own.is_mixed))
        return self._call(own.dot, "i32", (total, "i32"), (left, "i8"), (right, "i8"))

    def add_nibbles(self, partial: str, nibbles: str, signed: str) -> str:
        """Of bytes up to 15 and signed ones. `widened_nibbles` makes sums of what this gives."""
        if self.instructions.depth == 4:
            return self.add_dot(partial, nibbles, signed)
        if not self.instructions.byte_pairs:
            return self.add(partial, self._quads(nibbles, signed, is_mixed=False))
        pairs = self._call(self.instructions.byte_pairs, "i16", (nibbles, "i8"), (signed, "i8"))
        kind = vector_type(*self._parts("i16"))
        return self.as_words(self.on("arith.addi", kind, self._split(partial, "i16"), pairs), "i16")

    def widened_nibbles(self, partial: str, factor: int) -> str:
        if self.instructions.byte_pairs:
            return self._pairs(partial, self.repeated(factor << 16 | factor))
        return self.on("arith.muli", self.register, partial, self.repeated(factor))

    def bits(self, words: str, shift: int, mask: int) -> str:
        shifted = self.on("arith.shrui", self.register, words, self.repeated(shift))
        return self.on("arith.andi", self.register, shifted, self.repeated(mask))

    def _parts(self, element: str) -> tuple[int, str]:
        return self.lanes * 32 // int(element[1:]), element

    def _split(self, words: str, element: str) -> str:
        if element == "i32":
            return words
        return self.cast("llvm.bitcast", words, (self.lanes, "i32"), self._parts(element))

    def _call(self, intrinsic: str, result: str, *operands: tuple[str, str]) -> str:
        values = ", ".join(self._split(*each) for each in operands)
        types = ", ".join(vector_type(*self._parts(element)) for _, element in operands)
        signature = f"({types}) -> {vector_type(*self._parts(result))}"
        return self.value("v", f'llvm.call_intrinsic "{intrinsic}"({values}) : {signature}')

    def _pairs(self, left: str, right: str) -> str:
        if not self.instructions.dot:
            return self.pairwise_product(left, right)
        return self._call(self.instructions.dot, "i32", (left, "i16"), (right, "i16"))

    def _quads(self, left: str, right: str, *, is_mixed: bool) -> str:
        count, wide = 4 * self.lanes, vector_type(4 * self.lanes, "i32")
        factors = (
            self.convert(self._split(words, "i8"), count, element, "i32")
            for words, element in ((left, "ui8" if is_mixed else "i8"), (right, "i8"))
        )
        products = self.on("arith.muli", wide, *factors)
        parts = (self.shuffle(products, products, wide, range(i, count, 4)) for i in range(4))
        return reduce(self.add, parts)


def zero_point(code: Vectors, zero: Buffer | int, given: str, element: str) -> str:
    """In every lane, from a number or from an operand of the type `given`."""
    if isinstance(zero, int):
        return code.constant(
            "zero",
            f"dense<{float(zero) if is_float(element) else zero}> : "
            f"{vector_type(code.lanes, element)}",
        )
    return code.convert(code.broadcast(zero, 0), code.lanes, given, element)
