"""The dot products of AVX2 and AVX-512."""

from typing import ClassVar

from .base import NIBBLES, QUANTIZED, DotProduct, MicroKernel

_PMADDWD = {256: "llvm.x86.avx2.pmadd.wd", 512: "llvm.x86.avx512.pmaddw.d.512"}
_PMADDUBSW = {256: "llvm.x86.avx2.pmadd.ub.sw", 512: "llvm.x86.avx512.pmaddubs.w.512"}


class Vpdpbusd(DotProduct):
    name = "vpdpbusd"
    help = "VNNI's dot products of unsigned and signed bytes"
    serves = (QUANTIZED, NIBBLES)
    types = ("ui8", "i8", "i32")
    features: ClassVar = {32: "avx_vnni", 64: "avx512_vnni"}
    intrinsic = "llvm.x86.avx512.vpdpbusd.{}"


class Vpmaddwd(MicroKernel):
    name = "vpmaddwd"
    help = "dot products of pairs of i16"
    serves = (QUANTIZED,)
    types = ("i16", "i16", "i32")
    features: ClassVar = {32: "avx2", 64: "avx512bw"}

    def multiply_add(self, lhs: str, rhs: str, total: str) -> str:
        pairs = self.code.intrinsic(_PMADDWD[self.bits], "i32", (lhs, "i16"), (rhs, "i16"))
        return self.code.add(total, pairs)


class Vpmaddubsw(MicroKernel):
    """A lane accumulates in two halves of 16 bits, which only nibbles keep from saturating."""

    name = "vpmaddubsw"
    help = "dot products of pairs of bytes, in 16 bits"
    serves = (NIBBLES,)
    types = ("ui8", "i8", "i32")
    features = Vpmaddwd.features

    def multiply_add(self, lhs: str, rhs: str, total: str) -> str:
        code = self.code
        pairs = code.intrinsic(_PMADDUBSW[self.bits], "i16", (lhs, "ui8"), (rhs, "i8"))
        halves = code.reinterpret(total, "i32", "i16")
        halves = code.op("arith.addi", halves, pairs, element="i16", lanes=2 * code.lanes)
        return code.reinterpret(halves, "i16", "i32")

    def scaled(self, total: str, factor: int) -> str:
        factors = self.code.repeated(factor << 16 | factor)
        return self.code.intrinsic(_PMADDWD[self.bits], "i32", (total, "i16"), (factors, "i16"))


MICRO_KERNELS = [Vpdpbusd, Vpmaddwd, Vpmaddubsw]
