"""The sources of lhs for weights in blocks. They also give each block's sum and scale."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, reduce

from ....core.arithmetic import round_up
from ....core.elements import range_of
from ....core.sizes import Size
from ....emitters.activations import apply, bounded, number
from ....emitters.builder import Index
from ....emitters.vectors import Buffer
from ....operations.block_matmul import BlockMatmul
from ....operations.quantize import LEAST_PEAK
from ..gemm.nest import LoopState, MultiplyStrip
from ..gemm.tiles import Tiles
from ..gemm.workgroup import ROWS, Matrix, Workgroup
from ..rows import RowProgram
from .matrix import MatrixRows

# Adding this rounds to a whole number, which the lowest bits then hold.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000


class BlockRows(MatrixRows):
    """The rows are read where they lie, and a tile's blocks are summed before its panels."""

    def __init__(
        self, workgroup: Workgroup, operation: BlockMatmul, buffers: Mapping[str, Buffer]
    ) -> None:
        super().__init__(workgroup)
        self.operation, self.buffers = operation, buffers
        self.minus_zero = range_of(operation.weight_type)[0] - operation.zero
        is_whole = not operation.zero_type and self.minus_zero in range(-255, 1)
        self.has_offsets = is_whole and operation.factor_type == "i8"
        """If so, each sum is an integer that has been multiplied by minus the zero point."""
        self.strip_rows = min(self.config["strip"] or operation.m, operation.m)
        self.stride = round_up(operation.blocks, self.code.lanes)
        rows = self.strip_rows if operation.rounds_lhs else self.mr
        self.sums = workgroup.scratch(rows * self.stride, "i32" if self.has_offsets else "f32")

    def one_row(self) -> Matrix:
        """Return an lhs of a single row, as every workgroup multiplies it."""
        return self.workgroup.lhs

    def begin_rows(self, tile: LoopState) -> None:
        code, operation, element = self.code, self.operation, self.sums.element
        add = partial(code.op, "arith.addi" if self.has_offsets else "arith.addf", element=element)
        with code.loop("row", 0, tile.height) as row, code.loop("block", 0, operation.blocks) as b:
            start = tile.lhs.at(tile.first_row + row, b * operation.block)
            parts = (code.load(start + at) for at in range(0, operation.block, code.lanes))
            total = reduce(add, (code.convert(each, start.element, element) for each in parts))
            total = self._offset(code.reduce_lanes(total, add, element))
            code.store(total, self.sums + row * self.stride + b, 1)

    def _offset(self, sums: str) -> str:
        if not self.has_offsets:
            return sums
        return self.code.op("arith.muli", sums, self.code.repeated(self.minus_zero))

    def sum(self, tile: LoopState, row: int, block: Index) -> str:
        return self.code.broadcast(self.sums + row * self.stride + block)

    def scale(self, tile: LoopState, row: int, block: Index) -> str | None:
        if "lhs_scales" not in self.buffers:
            return None
        place = (tile.origin + tile.first_row + row) * self.operation.blocks + block
        return self.code.broadcast(self.buffers["lhs_scales"] + place)


class PreparedRows(BlockRows):
    """A workgroup first takes its own rows of a strip through the norm and the rounding."""

    def __init__(
        self, workgroup: Workgroup, operation: BlockMatmul, buffers: Mapping[str, Buffer]
    ) -> None:
        super().__init__(workgroup, operation, buffers)
        self.rows = workgroup.scratch(self.strip_rows * operation.k, operation.factor_type)
        if operation.rounds_lhs:
            self.scales = workgroup.scratch(self.strip_rows * self.stride, "f32")
            self.inverses = workgroup.scratch(self.code.lanes, "f32")
            self.by_block = workgroup.scratch(self.code.lanes**2, "i32")
        if operation.rounds_lhs and operation.norm:
            self.normalized = workgroup.scratch(operation.k, "f32")

    def each_strip(self, multiply: MultiplyStrip) -> None:
        def prepare(strip: Matrix, batch: Index, origin: Index, count: Size) -> None:
            tiles = Tiles(self.code, count, self.mr)
            first, stop = map(tiles.first_row, self.workgroup.share(tiles.count, ROWS))
            with self.code.loop("row", first, stop) as row:
                self._prepare(strip.at(row, 0), row)
            multiply(replace(strip, buffer=self.rows), batch, origin, count)

        super().each_strip(prepare)

    def one_row(self) -> Matrix:
        self._prepare(self.workgroup.lhs.buffer, 0)
        return replace(self.workgroup.lhs, buffer=self.rows)

    def _prepare(self, source: Buffer, row: Index) -> None:
        code, operation, workgroup = self.code, self.operation, self.workgroup
        if operation.norm:
            to = self.normalized if operation.rounds_lhs else self.rows + row * operation.k
            operands = [each for name, each in self.buffers.items() if name.startswith("norm")]
            with code.in_lanes_of("f32"):
                view = workgroup.on_one_row(operation.prologue, source, operands, to)
                RowProgram(view, 0, (0, 1), operation.k).emit()
            source = to
        if operation.rounds_lhs:
            code.each_vector(operation.blocks, partial(self._round, source, row))

    def _round(self, source: Buffer, row: Index, first: Index, count: int) -> None:
        """Round up to a vector's worth of blocks, whose peaks and sums each end up in one lane."""
        code, length, lanes = self.code, self.operation.block, self.code.lanes
        inverses, by_block = self.inverses, self.by_block

        def reduced(term: Callable[[Index, Index], str], op: str) -> str:
            combine = partial(code.op, op)
            with code.loop("block", 0, count) as block:
                places = ((first + block) * length + at for at in range(0, length, lanes))
                total = reduce(combine, (term(block, place) for place in places))
                code.store(total, by_block + block * lanes)
            totals = [code.load(by_block + block * lanes) for block in range(count)]
            return code.reduced_each(totals + [code.zeros()] * (lanes - count), combine)

        def magnitude(block: Index, place: Index) -> str:
            """As integers, magnitudes keep their order, and a NaN is the greatest."""
            bits = code.reinterpret(code.load(source + place), "f32", "i32")
            return code.op("arith.andi", bits, code.repeated(2**31 - 1))

        def step(block: Index, place: Index) -> str:
            factors = code.load(source + place), code.broadcast(inverses + block)
            scaled = apply(code, "arith.mulf", *factors)
            rounded = apply(code, "arith.addf", scaled, number(code, _ROUNDER))
            bits = code.reinterpret(rounded, "f32", "i32")
            code.store(code.convert(bits, "i32", "i8"), self.rows + row * self.operation.k + place)
            return code.op("arith.subi", bits, code.repeated(_ROUNDER_BITS))

        peaks = code.reinterpret(reduced(magnitude, "arith.maxsi"), "i32", "f32")
        peaks = bounded(code, peaks, "olt", number(code, LEAST_PEAK))
        scales = apply(code, "arith.divf", peaks, number(code, 127))
        code.store(scales, self.scales + row * self.stride + first)
        code.store(apply(code, "arith.divf", number(code, 1), scales), inverses)
        sums = code.convert(reduced(step, "arith.addi"), "i32", self.sums.element)
        code.store(self._offset(sums), self.sums + row * self.stride + first)

    def begin_rows(self, tile: LoopState) -> None:
        if not self.operation.rounds_lhs:
            super().begin_rows(tile)

    def sum(self, tile: LoopState, row: int, block: Index) -> str:
        if not self.operation.rounds_lhs:
            return super().sum(tile, row, block)
        return self.code.broadcast(self.sums + (tile.first_row + row) * self.stride + block)

    def scale(self, tile: LoopState, row: int, block: Index) -> str | None:
        if not self.operation.rounds_lhs:
            return None
        return self.code.broadcast(self.scales + (tile.first_row + row) * self.stride + block)
