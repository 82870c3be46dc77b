"""The sink for quantised products, whose accumulators start with the zero points' terms.

    Σ (a - za)(w - zw) = Σ a w - za Σ w - zw (Σ a - K za)

The epilogue then requantises, or scales to floats.
"""

from ....core.elements import middle_of
from ....emitters.builder import Index
from ....emitters.loops import Range, Values
from ....emitters.vectors import Buffer
from ....operations.quantized import QuantizedProduct
from ..gemm.nest import LhsSource, LoopState, Sink
from ..microkernels.base import Rows


class ZeroPoints(Sink):
    def __init__(
        self,
        lhs: LhsSource,
        operation: QuantizedProduct,
        column_sums: Buffer | None,
        lhs_zero: str,
        rhs_zero: Buffer | int,
    ) -> None:
        """`rhs_zero` is the weights' zero point from before they were made signed."""
        super().__init__(lhs.workgroup)
        self.lhs, self.operation, self.column_sums = lhs, operation, column_sums
        self.lhs_zero, self.rhs_zero = lhs_zero, rhs_zero
        self.is_grouped = operation.product.groups > 1
        if operation.has_rhs_zero:
            self.row_sums = self.workgroup.scratch(self.mr * self.code.lanes)

    def begin_rows(self, tile: LoopState) -> None:
        if self.operation.has_rhs_zero and not self.is_grouped:
            self._sum_rows(tile)

    def _sum_rows(self, tile: LoopState) -> None:
        """Store Σ a - K za for each row, as its product with a column of ones."""
        code, micro = self.code, self.micro
        whole, rest = divmod(self.workgroup.run, micro.depth)

        def ones(count: int) -> Values:
            return [code.repeated(sum(1 << (32 // micro.depth * i) for i in range(count)))]

        def sweep(steps: Range, rows: Rows, totals: Values) -> Values:
            last = steps[0] + whole
            totals = micro.accumulate((steps[0], last), rows, lambda _: ones(micro.depth), totals)
            return micro.accumulate((last, steps[1]), rows, lambda _: ones(rest), totals)

        first = code.op("arith.muli", self.lhs_zero, code.repeated(-self.workgroup.operation.k))
        for row, total in enumerate(self.lhs.over_k(tile, sweep, [first] * tile.height)):
            code.store(total, self.row_sums + row * code.lanes)

    def start(self, tile: LoopState) -> Values:
        code = self.code
        vectors = [(tile.panel * self.nr + at, valid) for at, valid in code.split(tile.width)]

        def less(total: str, left: str, right: str) -> str:
            return code.op("arith.subi", total, code.op("arith.muli", left, right))

        if self.operation.has_rhs_zero and self.is_grouped:  # Each group has its own rows.
            self._sum_rows(tile)
        totals = [code.zeros()] * len(vectors)
        if self.column_sums:
            sums = self.column_sums + tile.batch * self.workgroup.n
            totals = [less(totals[0], self.lhs_zero, code.load(sums + at, n)) for at, n in vectors]
        if not self.operation.has_rhs_zero:
            return totals * tile.height
        zeros = [self._signed_zero(*each) for each in vectors]
        return [
            less(total, code.load(self.row_sums + row * code.lanes), zero)
            for row in range(tile.height)
            for total, zero in zip(totals, zeros, strict=True)
        ]

    def _signed_zero(self, column: Index, valid: int) -> str:
        code, zero, element = self.code, self.rhs_zero, self.operation.rhs_type
        if isinstance(zero, int):
            return code.repeated(zero - middle_of(element))
        loaded = code.convert(code.load(zero + column, valid), element, "i32")
        return code.add(loaded, code.repeated(-middle_of(element)))
