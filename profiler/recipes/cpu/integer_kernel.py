"""The loops of the `integer` recipe."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import cast

from ...core.arithmetic import ceil_div
from ...core.elements import middle_of
from ...core.sizes import Size
from ...core.target import Target
from ...emitters import linalg
from ...emitters.builder import Function, Index, Tensor
from ...emitters.bytes import ByteVectors, zero_point
from ...emitters.epilogue import Operands, converted
from ...emitters.loops import Values
from ...emitters.vectors import Buffer, vector_type
from ...emitters.words import CACHE_LINE_BYTES
from ...operations.product import Product
from ...operations.quantized import QuantizedProduct
from ...operations.window import Window
from ..config import Dispatch
from ..products import as_matmul, copies_patches
from .gemm.tiles import Tiles
from .gemm.windows import each_window_strip, run_offset, window_corner
from .gemm.workgroup import Workgroup
from .loop_kernel import LoopKernel
from .strips import Strip


def sliding_window_of(product: Product) -> Window | None:
    """None where the rows of lhs are all that is multiplied."""
    window = product.window
    return window if window and (copies_patches(product) or window.groups > 1) else None


class IntegerKernel:
    def __init__(
        self,
        function: Function,
        dispatch: Dispatch[QuantizedProduct],
        target: Target,
        given: Operands,
    ) -> None:
        self.function, self.operation, self.config = function, dispatch.operation, dispatch.config
        operation, self.code = dispatch.operation, ByteVectors(target)
        self.product, self.depth = operation.product, self.code.instructions.depth
        self.window, self.nr = sliding_window_of(self.product), self.config["nr"]
        self.run = self.window.run if self.window else self.product.k
        self.runs, self.run_words = self.product.k // self.run, ceil_div(self.run, self.depth)
        lhs, lhs_zero, rhs, rhs_zero = operation.split(given.tensors)
        if given.layouts and not self.window:
            lhs = linalg.laid_out(function, lhs, given.layouts[0], self.product.lhs_shape)
            given = replace(given, layouts={})
        # The weights are made signed.
        shift = -middle_of(operation.rhs_type)
        shape = (self.product.size("batch"), self.runs, self.run, self.product.n)
        rhs = converted(function.weights, linalg.reshape(function.weights, rhs, shape), "i8", shift)
        tensors = {
            "lhs": lhs,
            "panels": linalg.pack(
                function.weights, rhs, "brkn", "bnrk", {"n": self.nr, "k": self.depth}
            ),
        }
        if self.depth == 4:
            by_column = linalg.reshape(function.weights, rhs, (shape[0], self.product.k, shape[3]))
            tensors["column_sums"] = linalg.reduce(
                function.weights, converted(function.weights, by_column, "i32"), 1, "arith.addi"
            )
        zeros = {"lhs_zero": lhs_zero, "rhs_zero": rhs_zero}
        tensors |= {name: zero for name, zero in zeros.items() if isinstance(zero, Tensor)}
        matmul = Dispatch(as_matmul(self.product), self.config)
        self.workgroup = Workgroup(
            matmul, target, replace(given, tensors=tuple(tensors.values())), self.code
        )
        self.buffers = dict(zip(tensors, self.workgroup.inputs, strict=True))
        self.rhs_zero = None if isinstance(rhs_zero, Tensor) else rhs_zero + shift
        self.form = LhsForm(
            self.code, operation.lhs_type, self.buffers.get("lhs_zero") or cast(int, lhs_zero)
        )
        self.is_ready = self.form.is_as_given and self.run % self.depth == 0
        mr, lanes = self.config["mr"], self.code.lanes
        self.row_sums = self.workgroup.scratch(mr * lanes) if operation.has_rhs_zero else None

    def call(self) -> Tensor:
        workgroup, code, k = self.workgroup, self.code, self.product.k
        if window := self.window:

            def multiply(buffer: Buffer, start: Index, origin: Index, count: int) -> None:
                def corners(first: Index, height: int) -> tuple[Buffer, list[Index]]:
                    return buffer, [
                        start + window_corner(code, window, first + row) for row in range(height)
                    ]

                self._multiply(corners, 0, origin, count)

            new_strip = partial(ByteStrip, self.form, workgroup, window)
            each_window_strip(
                workgroup,
                window,
                self.product.size("images"),
                new_strip,
                multiply,
                is_ready=self.is_ready,
            )
            return workgroup.product(self.function, self.product.result_shape)
        lhs, lanes = self.buffers["lhs"], 2 * code.lanes
        copy = (
            None
            if self.is_ready
            else workgroup.scratch(self.config["mr"] * k + lanes, self.form.element)
        )
        with code.loop("batch", *workgroup.batch_range()) as batch:

            def rows(first: Index, height: int) -> tuple[Buffer, list[Index]]:
                buffer, start = lhs, (batch * workgroup.m + first) * k
                if copy:

                    def convert(at: Index, valid: int) -> None:
                        vector = self.form.converted(
                            code.load(lhs, start + at, valid, lanes), lanes
                        )
                        code.store(vector, copy[0], copy[1] + at, lanes, lanes)

                    workgroup.each_vector(height * k, convert, lanes)
                    buffer, start = copy
                return buffer, [start + row * k for row in range(height)]

            self._multiply(rows, batch, 0, workgroup.m)
        return workgroup.product(self.function, self.product.result_shape)

    def _multiply(
        self,
        rows_of: Callable[[Index, int], tuple[Buffer, list[Index]]],
        batch: Index,
        origin: Index,
        count: Size,
    ) -> None:
        """`rows_of` says where each row of a tile starts."""
        code, workgroup, n, nr = self.code, self.workgroup, self.product.n, self.nr
        tiles = Tiles(code, count, self.config["mr"])

        def one_tile(_: Index, first: Index, height: int) -> None:
            lhs, starts = rows_of(first, height)
            kr = self.config["kr"] if tiles.is_common(height) else 1
            is_grouped = self.window and self.window.groups > 1
            if not is_grouped:
                self._sum_rows(lhs, starts)
            with code.loop("panel", *panels) as panel:
                if self.window and is_grouped:
                    starts = [
                        s + code.divide(panel * nr, n // self.window.groups) * self.run
                        for s in starts
                    ]
                    self._sum_rows(lhs, starts)
                code.by_size(
                    panel,
                    n,
                    nr,
                    partial(self._tile, lhs, starts, (batch, origin + first, panel), kr),
                )

        with code.blocks(
            "nc", *workgroup.n_range(ceil_div(n, nr)), ceil_div(self.config["nc"], nr)
        ) as panels:
            tiles.each(workgroup.m_range(tiles.count), one_tile)

    def _over_k(
        self,
        lhs: Buffer,
        starts: Sequence[Index],
        sums: Values,
        rhs: Callable[[Index, int], Values],
        kr: int,
    ) -> Values:
        """`rhs` gives the vectors for a word along K, of which so many elements are real."""
        code, depth = self.code, self.depth

        def one_run(run: Index, sums: Values) -> Values:
            offset = run_offset(code, self.window, run) if self.window else 0

            def step(k: Index, sums: Values, valid: int = depth) -> Values:
                right, totals = rhs(run * self.run_words + k, valid), iter(sums)
                words = (code.word_at(lhs, start + offset + k * depth) for start in starts)
                return [code.add_dot(next(totals), word, each) for word in words for each in right]

            whole, rest = divmod(self.run, depth)
            sums = code.along_k((0, whole), min(kr, whole or 1), sums, step)
            return step(whole, sums, rest) if rest else sums

        return code.carry("run", (0, self.runs, 1), sums, code.register, one_run)

    def _sum_rows(self, lhs: Buffer, starts: Sequence[Index]) -> None:
        if not self.row_sums:
            return
        code, (buffer, start) = self.code, self.row_sums

        def ones(_: Index, valid: int) -> Values:
            return [code.repeated(sum(1 << (32 // self.depth * place) for place in range(valid)))]

        first = code.on("arith.muli", code.register, self.form.zero, code.repeated(-self.product.k))
        for row, total in enumerate(self._over_k(lhs, starts, [first] * len(starts), ones, 1)):
            code.store(total, buffer, start + row * code.lanes, code.lanes, code.lanes)

    def _tile(
        self,
        lhs: Buffer,
        starts: Sequence[Index],
        place: tuple[Index, Index, Index],
        kr: int,
        width: int,
    ) -> None:
        code, workgroup, (batch, first_row, panel) = self.code, self.workgroup, place
        n, nr, lanes, panels = self.product.n, self.nr, code.lanes, self.buffers["panels"]
        vectors = workgroup.vectors(width)
        start = (batch * ceil_div(n, nr) + panel) * (self.runs * self.run_words)

        def weights(word: Index, _: int) -> Values:
            at = (start + word) * (nr * self.depth)
            for line in range(0, nr * self.depth if self.config["ahead"] else 0, CACHE_LINE_BYTES):
                code.prefetch(panels, at + line + self.config["ahead"], level=1)
            return [
                code.words_at(panels, at + lane * self.depth, self.depth) for lane, _ in vectors
            ]

        def less(total: str, left: str, right: str) -> str:
            return code.on(
                "arith.subi",
                code.register,
                total,
                code.on("arith.muli", code.register, left, right),
            )

        def rhs_zero(lane: int, valid: int) -> str:
            if self.rhs_zero is not None:
                return code.repeated(self.rhs_zero)
            loaded = code.load(self.buffers["rhs_zero"], panel * nr + lane, valid, lanes)
            element = self.operation.rhs_type
            return code.add(
                code.convert(loaded, lanes, element, "i32"), code.repeated(-middle_of(element))
            )

        sums = [code.repeated(0)] * len(vectors)
        if column_sums := self.buffers.get("column_sums"):
            loaded = (
                code.load(column_sums, batch * n + panel * nr + lane, valid, lanes)
                for lane, valid in vectors
            )
            sums = [less(sums[0], self.form.zero, each) for each in loaded]
        sums *= len(starts)
        if self.row_sums:
            buffer, at = self.row_sums
            pairs = product(range(len(starts)), [rhs_zero(*each) for each in vectors])
            sums = [
                less(total, code.load(buffer, at + row * lanes, lanes, lanes), zero)
                for total, (row, zero) in zip(sums, pairs, strict=True)
            ]
        sums = self._over_k(lhs, starts, sums, weights, kr)
        workgroup.finish_tile((batch, first_row, panel * nr), width, sums, self.config["mr"] * nr)


class LhsForm:
    """lhs as the instruction takes it: centred in 16 bits, or bytes of the sign that it wants."""

    def __init__(self, code: ByteVectors, given: str, zero: Buffer | int) -> None:
        self._code, self._given, own = code, given, code.instructions
        self.element = "i16" if own.depth == 2 else "i8"
        self._shift = middle_of("ui8" if own.is_mixed else "i8") - middle_of(given)
        self.is_as_given = own.depth == 4 and not self._shift
        self._zeros = zero_point(code, zero, given, "i32")
        self.zero = (
            code.add(self._zeros, code.repeated(self._shift))
            if own.depth == 4
            else code.repeated(0)
        )
        """Its zero point, in each word."""

    def _narrow(self, words: str, lanes: int) -> str:
        vector = self._code.shuffle(words, words, self._code.register, [0] * lanes)
        return self._code.convert(vector, lanes, "i32", self.element)

    def padding(self, lanes: int) -> str:
        return self._narrow(self.zero, lanes)

    def converted(self, vector: str, lanes: int) -> str:
        code, kind = self._code, vector_type(lanes, self.element)
        if self.element == "i8":
            return code.on(
                "arith.xori", kind, vector, code.repeated(-abs(self._shift), "i8", lanes)
            )
        wide = code.convert(vector, lanes, self._given, "i16")
        return code.on("arith.subi", kind, wide, self._narrow(self._zeros, lanes))


class ByteStrip(Strip):
    def __init__(
        self, form: LhsForm, kernel: LoopKernel, window: Window, rows: int, width: int
    ) -> None:
        super().__init__(kernel, window, rows, width, form.element)
        self._form = form

    def padding(self, lanes: int) -> str:
        return self._form.padding(lanes)

    def converted(self, vector: str, lanes: int) -> str:
        return self._form.converted(vector, lanes)
