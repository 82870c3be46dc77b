"""Micro-kernels in plain vector ops, which run on every processor."""

from functools import reduce

from .base import NIBBLES, QUANTIZED, MicroKernel


class Fma(MicroKernel):
    name = "fma"
    help = "fused multiply-adds in f32"
    serves = ("f32", "f16", "bf16")
    types = ("f32", "f32", "f32")
    spare_registers = 1


class Fma64(MicroKernel):
    name = "fma64"
    help = "fused multiply-adds in f64"
    serves = ("f64",)
    types = ("f64", "f64", "f64")
    spare_registers = 1


class IntegerMultiply(MicroKernel):
    name = "multiply"
    help = "multiplications and additions in i32"
    serves = ("i32",)
    types = ("i32", "i32", "i32")


class Widening(MicroKernel):
    def multiply_add(self, lhs: str, rhs: str, total: str) -> str:
        code, count = self.code, self.depth * self.code.lanes
        factors = (
            code.convert(code.reinterpret(words, "i32", element), element, "i32", count)
            for words, element in ((lhs, self.lhs), (rhs, self.rhs))
        )
        products, kind = code.op("arith.muli", *factors, lanes=count), code.type_of(lanes=count)
        picks = (range(first, count, self.depth) for first in range(self.depth))
        parts = (code.shuffle(products, products, kind, each) for each in picks)
        return code.add(total, reduce(code.add, parts))


class WideningPairs(Widening):
    """LLVM makes one `pmaddwd` of a step on x86, or one `vpdpwssd` with VNNI."""

    name = "pairs"
    help = "widening multiplications of pairs of i16"
    serves = ("i8", QUANTIZED)
    types = ("i16", "i16", "i32")


class WideningBytes(Widening):
    name = "bytes"
    help = "widening multiplications of four bytes"
    serves = (NIBBLES,)
    types = ("i8", "i8", "i32")
    rate = 0.25


MICRO_KERNELS = [Fma, Fma64, IntegerMultiply, WideningPairs, WideningBytes]
