"""Converting lhs into the type that a micro-kernel takes."""

from functools import partial

from ....core.elements import middle_of
from ....emitters.builder import signless
from ....emitters.vectors import Buffer, Vectors
from ..microkernels.base import MicroKernel


def zero_point(code: Vectors, zero: Buffer | int, element: str) -> str:
    """Put a zero point in every lane as i32. It is a number, or an operand of type `element`."""
    if isinstance(zero, int):
        return code.repeated(zero, "i32")
    return code.convert(code.broadcast(zero), element, "i32")


class Conversion:
    def __init__(self, micro: MicroKernel, given: str) -> None:
        self.code, self.given, self.element = micro.code, given, signless(micro.lhs)
        self.is_needed = given != micro.lhs

    def load(self, source: Buffer, valid: int, lanes: int) -> str:
        vector = self.code.load(source, valid, lanes)
        return self.code.convert(vector, self.given, self.element, lanes)

    def padding(self, lanes: int) -> str:
        return self.code.zeros(lanes, self.element)


class QuantizedConversion(Conversion):
    """Bytes are widened to i16 less their zero point, or moved to the sign that is wanted. `zero`
    is their zero point afterwards."""

    def __init__(self, micro: MicroKernel, given: str, zero: Buffer | int) -> None:
        super().__init__(micro, given)
        self._given_zero = zero_point(self.code, zero, given)
        self.zero = self.code.zeros()
        if self.element == "i8":
            shift = middle_of(micro.lhs) - middle_of(given)
            self.zero = self.code.add(self._given_zero, self.code.repeated(shift))

    def _narrowed(self, words: str, lanes: int) -> str:
        vector = self.code.shuffle(words, words, self.code.register, [0] * lanes)
        return self.code.convert(vector, "i32", self.element, lanes)

    def load(self, source: Buffer, valid: int, lanes: int) -> str:
        op = partial(self.code.op, element=self.element, lanes=lanes)
        vector = super().load(source, valid, lanes)
        if self.element == "i16":
            return op("arith.subi", vector, self._narrowed(self._given_zero, lanes))
        sign_bits = self.code.repeated(-128, "i8", lanes)
        return op("arith.xori", vector, sign_bits) if self.is_needed else vector

    def padding(self, lanes: int) -> str:
        return self._narrowed(self.zero, lanes)
