"""Arm's dot products."""

from typing import ClassVar

from .base import NIBBLES, QUANTIZED, DotProduct


class Sdot(DotProduct):
    name = "sdot"
    help = "dot products of signed bytes"
    serves: ClassVar[tuple[str, ...]] = (QUANTIZED, NIBBLES)
    types = ("i8", "i8", "i32")
    features: ClassVar = {16: "asimddp"}
    intrinsic = "llvm.aarch64.neon.sdot"


MICRO_KERNELS = [Sdot]
