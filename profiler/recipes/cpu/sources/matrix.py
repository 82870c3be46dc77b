"""Sources for an lhs that is a matrix."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from ....core.arithmetic import ceil_div
from ....core.sizes import highest, lowest, ranged
from ....emitters.builder import Index
from ....emitters.layouts import Layout
from ....emitters.loops import Values
from ....emitters.vectors import Buffer
from ..gemm.nest import LhsSource, LoopState, MultiplyStrip, Sweep
from ..gemm.workgroup import BATCH, Workgroup
from .conversions import Conversion
from .packing import copy_line, copy_step, padded_stride


class MatrixRows(LhsSource):
    """The rows are read where they lie."""

    def each_strip(self, multiply: MultiplyStrip) -> None:
        code, workgroup = self.code, self.workgroup
        m, strip = workgroup.m, self.config["strip"]
        with code.loop("batch", *workgroup.share(workgroup.batch, BATCH)) as batch:
            lhs = workgroup.lhs.in_batch(batch)
            if not strip or highest(m) <= strip:
                multiply(lhs, batch, 0, m)
                return
            strips = code.ceil_divide(m, strip)
            with code.loop("strip", 0, strips) as number:
                first, stop = code.share(m, strips, number)
                count = ranged(code.index(stop - first), min(lowest(m), (strip + 1) // 2), strip)
                multiply(replace(lhs, buffer=lhs.at(first, 0)), batch, first, count)

    def over_k(self, tile: LoopState, sweep: Sweep, totals: Values) -> Values:
        return sweep(tile.k, lambda k: [self.at(tile, i, k) for i in range(tile.height)], totals)

    def at(self, tile: LoopState, row: int, k: Index) -> Buffer:
        return tile.lhs.at(tile.first_row + row, k * self.micro.depth)

    def prefetch(self, tile: LoopState, k: Index) -> None:
        """Each panel fetches its share of the next tile's rows."""
        if not self.config["prefetch"] or tile.lhs.k_is_outer or self.workgroup.keeps_panel:
            return
        rows = ceil_div(tile.height, self.workgroup.block_panels)
        first = self.code.minimum((tile.panel - tile.panels[0]) * rows, tile.height - rows)
        first += tile.first_row + tile.height
        for row in range(rows):
            self.code.prefetch(tile.lhs.at(first + row, k * self.micro.depth), level=2)


class JoinedRows(MatrixRows):
    """Each stretch of K is read from an image of its own, whose pixels are the rows."""

    def over_k(self, tile: LoopState, sweep: Sweep, totals: Values) -> Values:
        code, first, start = self.code, tile.origin + tile.first_row, 0
        for buffer, layout in self.workgroup.parts_of_lhs(()):
            pixels, stop = (
                Layout.of([chain(*layout.axes[:-1])]).axes[0],
                start + highest(layout.shape[-1]),
            )
            rows = [code.offset(pixels, first + row) - start for row in range(tile.height)]
            low = code.maximum(tile.k[0], start)
            steps = low, code.maximum(code.minimum(tile.k[1], stop), low)
            starts = [buffer + layout.offset + row for row in rows]
            totals, start = sweep(steps, partial(_moved, starts), totals), stop
        return totals

    def prefetch(self, tile: LoopState, k: Index) -> None:
        pass


def _moved(starts: Sequence[Buffer], k: Index) -> list[Buffer]:
    return [start + k for start in starts]


class PackedRows(MatrixRows):
    """Each cache block of lhs is copied into words."""

    def __init__(self, workgroup: Workgroup) -> None:
        super().__init__(workgroup)
        self.stride = padded_stride(self.micro, workgroup.kc)
        self.packed = workgroup.scratch(workgroup.block_tiles * self.mr * self.stride)

    def at(self, tile: LoopState, row: int, k: Index) -> Buffer:
        k -= tile.k[0]
        offset = k * tile.row_tiling.tallest + row if tile.lhs.k_is_outer else k + row * self.stride
        return self.packed + (tile.row_tile - tile.row_tiles[0]) * (self.mr * self.stride) + offset

    def begin_block(self, tile: LoopState) -> None:
        def lines(tile: LoopState) -> None:
            for row in range(tile.height):
                line, to = tile.lhs.at(tile.first_row + row, 0), self.at(tile, row, tile.k[0])
                copy_line(self.micro, line, tile.lhs.k, tile.k, to)

        def step(k: Index, tile: LoopState) -> None:
            to = self.at(tile, 0, k)
            copy_step(self.micro, tile.lhs, tile.first_row, tile.height, tile.height, k, to)

        self.code.line("// Pack a block of lhs.")
        if not tile.lhs.k_is_outer:
            self.each_row_tile(tile, lines)
            return
        with self.code.loop("k", *tile.k) as k:
            self.each_row_tile(tile, partial(step, k))


class ConvertedRows(MatrixRows):
    """One tile's rows are converted at a time. A row's last word may run on into the next row."""

    def __init__(self, workgroup: Workgroup, conversion: Conversion) -> None:
        super().__init__(workgroup)
        self.conversion, self.lanes = conversion, 2 * self.code.lanes
        self.copy = workgroup.scratch(self.mr * workgroup.lhs.k + self.lanes, conversion.element)

    def at(self, tile: LoopState, row: int, k: Index) -> Buffer:
        return self.copy + row * tile.lhs.k + k * self.micro.depth

    def begin_rows(self, tile: LoopState) -> None:
        def convert(at: Index, valid: int) -> None:
            vector = self.conversion.load(tile.lhs.at(tile.first_row, at), valid, self.lanes)
            self.code.store(vector, self.copy + at, lanes=self.lanes)

        self.code.each_vector(tile.height * tile.lhs.k, convert, self.lanes)
