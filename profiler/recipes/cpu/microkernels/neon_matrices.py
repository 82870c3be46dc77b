"""Arm's matrix instructions, which add two words of two rows and two columns to a 2×2 block."""

from collections.abc import Callable
from typing import ClassVar

from ....core.elements import BYTES
from ....emitters.builder import Index
from ....emitters.loops import Range, Values
from ....emitters.vectors import Buffer
from .base import QUANTIZED, Columns, DotProduct, Rows
from .bfloat16 import Bfdot
from .neon import Sdot


class MatrixProduct(DotProduct):
    """An odd row or step is left to the dot product that has the same types."""

    matrix_intrinsic: ClassVar[str]
    spare_registers = 9  # With fewer, LLVM spills accumulators around the shuffles.
    rate = 1.4  # It would be 2, but for the shuffles that pair the operands up.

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
        code, (start, stop), first = self.code, steps, lhs(steps[0])
        width, paired = len(tile) // len(first), len(first) // 2 * 2
        if not paired or lhs(start + 1)[0] != first[0] + 4 // BYTES[first[0].element]:
            return super().accumulate(steps, lhs, rhs, tile, unrolling, prefetch, is_whole)

        def regrouped(tile: Values) -> Values:
            """Turn each two rows of vectors into two rows of 2×2 blocks, or back."""
            tile = list(tile)
            for upper in (i for i in range(paired * width) if i // width % 2 == 0):
                both = tile[upper], tile[upper + width], code.register
                tile[upper] = code.shuffle(*both, (0, 1, 4, 5))
                tile[upper + width] = code.shuffle(*both, (2, 3, 6, 7))
            return tile

        def two_steps(number: Index, tile: Values) -> Values:
            k, totals, updated = start + 2 * number, iter(tile), list[str]()
            rows, early, late = lhs(k), rhs(k), rhs(k + 1)
            columns = [
                code.shuffle(*both, code.register, picks)
                for picks in ((0, 4, 1, 5), (2, 6, 3, 7))
                for both in zip(early, late, strict=True)
            ]
            for row in range(0, paired, 2):
                words = code.concatenate([self._two_words(at) for at in rows[row : row + 2]], 2)
                for each in columns:
                    updated.append(self.call(self.matrix_intrinsic, words, each, next(totals)))
            rest = self.update(map(self.broadcast, rows[paired:]), early, list(totals))
            return updated + self.update(map(self.broadcast, lhs(k + 1)[paired:]), late, rest)

        def fetch(number: Index) -> None:
            prefetch(start + 2 * number)

        pairs = code.divide(stop - start, 2)
        tile = code.unrolled((0, pairs), max(1, unrolling // 4), regrouped(tile), two_steps, fetch)
        return super().accumulate((start + 2 * pairs, stop), lhs, rhs, regrouped(tile))

    def _two_words(self, source: Buffer) -> str:
        if source.element == self.accumulator:
            return self.code.load(source, lanes=2)
        return self.words(source, lanes=2)


class Bfmmla(MatrixProduct, Bfdot):
    name = "bfmmla"
    help = "Arm's products of 2×4 matrices of bf16"
    matrix_intrinsic = "llvm.aarch64.neon.bfmmla"


class Smmla(MatrixProduct, Sdot):
    name = "smmla"
    help = "Arm's products of 2×8 matrices of signed bytes"
    serves = (QUANTIZED,)
    features: ClassVar = {16: "i8mm"}
    matrix_intrinsic = "llvm.aarch64.neon.smmla"


MICRO_KERNELS = [Bfmmla, Smmla]
