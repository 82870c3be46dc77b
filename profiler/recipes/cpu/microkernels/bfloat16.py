"""Dot products of pairs of bf16, with f32 accumulators. The instructions flush denormals to 0."""

from typing import ClassVar

from .base import DotProduct


class Vdpbf16ps(DotProduct):
    name = "vdpbf16ps"
    help = "AVX-512's dot products of pairs of bf16"
    serves = ("bf16",)
    types = ("bf16", "bf16", "f32")
    features: ClassVar = dict.fromkeys((16, 32, 64), "avx512_bf16")
    spare_registers = 1
    intrinsic = "llvm.x86.avx512bf16.dpbf16ps.{}"


class Bfdot(Vdpbf16ps):
    name = "bfdot"
    help = "Arm's dot products of pairs of bf16"
    features: ClassVar = {16: "bf16"}
    intrinsic = "llvm.aarch64.neon.bfdot"


class EmulatedPairs(Vdpbf16ps):
    """This has the layout and the order of additions of `vdpbf16ps`, to test them anywhere."""

    name = "bf16_emulated"
    help = "pairs of bf16, taken apart for fused multiply-adds"
    features: ClassVar = {}
    rate = 0.3

    def multiply_add(self, lhs: str, rhs: str, total: str) -> str:
        code = self.code
        words = [code.reinterpret(each, "f32", "i32") for each in (lhs, rhs)]
        for op, number in (("arith.andi", -1 << 16), ("arith.shli", 16)):
            halves = (code.op(op, w, code.repeated(number, "i32"), element="i32") for w in words)
            left, right = (code.reinterpret(each, "i32", "f32") for each in halves)
            total = code.multiply_add(left, right, total)
        return total


MICRO_KERNELS = [Vdpbf16ps, Bfdot, EmulatedPairs]
