"""What a vector lane holds in the loop recipes."""

from dataclasses import dataclass

from ..core.elements import BYTES


@dataclass(frozen=True)
class Word:
    """16-bit floats widen to f32. Two i8 that follow each other along K become two i16 in one
    i32 lane, which processors multiply and add in one instruction."""

    element: str
    depth: int
    """Elements of K in one word."""

    @classmethod
    def of(cls, input_type: str) -> "Word":
        if input_type == "i8":
            return cls("i32", 2)
        return cls("f32" if input_type in ("f16", "bf16") else input_type, 1)

    @property
    def bytes(self) -> int:
        return BYTES[self.element]


# Blocks and slices of K are multiples of this many words, so that packing, which moves several
# words at a time, meets a ragged end only where K itself ends.
K_GRANULE = 4
CACHE_LINE_BYTES = 64
