"""The loop nest: cache blocking around a register tile.

    for each strip of rows that the source of lhs gives:
        for each block of nc columns, for each block of kc along K, for each block of mc rows:
            for each tile of mr rows and each panel of nr columns, in the config's order:
                the sink starts the accumulators, the micro-kernel adds to them, the sink stores

A block is packed just before it is used, so it never leaves the cache.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from math import gcd

from ....core.sizes import Size
from ....emitters.builder import Index
from ....emitters.loops import Range, Values
from ..microkernels.base import Rows
from .tiles import Tiles
from .workgroup import COLUMNS, K_GRANULE, ROWS, Matrix, Workgroup

Sweep = Callable[[Range, Rows, Values], Values]
"""Adds a range of steps along K to a tile's accumulators."""
MultiplyStrip = Callable[[Matrix, Index, Index, Size], None]
"""Takes a strip of lhs, its batch, its first row in the result, and its number of rows."""


@dataclass(frozen=True)
class LoopState:
    """This locates a register tile. Each loop of the nest fills in its own fields."""

    lhs: Matrix
    batch: Index
    origin: Index  # The strip starts at this row of the result.
    row_tiling: Tiles
    k: Range
    panels: Range
    row_tiles: Range
    row_tile: Index = 0
    first_row: Index = 0
    height: int = 0
    unrolling: int = 1
    panel: Index = 0
    width: int = 0


class NestStage:
    """The nest calls these hooks on each source and on the sink."""

    def __init__(self, workgroup: Workgroup) -> None:
        self.workgroup, self.config = workgroup, workgroup.config
        self.micro, self.code = workgroup.micro, workgroup.code
        self.mr, self.nr = self.config["mr"], self.config["nr"]

    def begin_block(self, tile: LoopState) -> None:
        """Prepare a cache block, as by packing it."""

    def begin_rows(self, tile: LoopState) -> None:
        """Prepare a tile's rows for all panels. With `order=nm` this is not called."""

    def prefetch(self, tile: LoopState, k: Index) -> None:
        """Fetch a little in each iteration over K. All at once would hold up its loads."""

    def each_panel(self, tile: LoopState, emit: Callable[[LoopState], None]) -> None:
        code, n = self.code, self.workgroup.n
        with code.loop("panel", *tile.panels) as panel:
            code.by_size(panel, n, self.nr, lambda w: emit(replace(tile, panel=panel, width=w)))

    def each_row_tile(self, tile: LoopState, emit: Callable[[LoopState], None]) -> None:
        def one(number: Index, first: Index, height: int) -> None:
            kr = self.config["kr"]
            if not tile.row_tiling.is_common(height):  # Less unrolling keeps the code small.
                kr = gcd(kr, 2) if self.micro.depth == 1 else 1
            emit(replace(tile, row_tile=number, first_row=first, height=height, unrolling=kr))

        tile.row_tiling.each(tile.row_tiles, one)


class LhsSource(NestStage, ABC):
    @abstractmethod
    def each_strip(self, multiply: MultiplyStrip) -> None:
        """Loop over this workgroup's strips of rows."""

    @abstractmethod
    def over_k(self, tile: LoopState, sweep: Sweep, totals: Values) -> Values:
        """Call `sweep` on each stretch of the block of K in which a row's words are in order."""


class RhsSource(NestStage, ABC):
    @abstractmethod
    def columns(self, tile: LoopState, k: Index) -> Values:
        """Load word `k` of each of the tile's columns."""

    def accumulate(
        self, tile: LoopState, lhs: LhsSource, totals: Values, prefetch: Callable[[Index], None]
    ) -> Values:
        """Add the tile's products in this block of K to `totals`."""
        kr, columns = tile.unrolling, partial(self.columns, tile)
        is_whole = gcd(self.workgroup.k_words, self.workgroup.kc, K_GRANULE) % kr == 0

        def sweep(steps: Range, rows: Rows, totals: Values) -> Values:
            return self.micro.accumulate(steps, rows, columns, totals, kr, prefetch, is_whole)

        return lhs.over_k(tile, sweep, totals)


class Sink(NestStage):
    """The plain sink takes a tile that has all of K, and applies the epilogue a row at a time."""

    def start(self, tile: LoopState) -> Values:
        zeros = self.code.zeros(element=self.workgroup.element)
        return [zeros] * (tile.height * len(self.code.split(tile.width)))

    def finish(self, tile: LoopState, totals: Values) -> None:
        code, vectors, column = self.code, self.code.split(tile.width), tile.panel * self.nr
        spilled = self.workgroup.spill(totals, self.workgroup.element, self.mr * self.nr)
        finishers = [self.workgroup.finisher(tile.batch, column + at, n) for at, n in vectors]
        with code.loop("row", 0, tile.height) as row:
            for place, finish in enumerate(finishers):
                total = code.load(spilled + (row * len(vectors) + place) * code.lanes)
                finish(tile.origin + tile.first_row + row, total)


def emit_nest(lhs: LhsSource, rhs: RhsSource, sink: Sink) -> None:
    workgroup, code = sink.workgroup, sink.code

    def multiply_tile(tile: LoopState) -> None:
        def prefetch(k: Index) -> None:
            for part in (rhs, sink, lhs):
                part.prefetch(tile, k)

        code.line(f"// A register tile of {tile.height}x{tile.width}.")
        sink.finish(tile, rhs.accumulate(tile, lhs, sink.start(tile), prefetch))

    def multiply_rows(tile: LoopState) -> None:
        for part in (lhs, rhs, sink):
            part.begin_rows(tile)
        rhs.each_panel(tile, multiply_tile)

    def multiply_strip(strip: Matrix, batch: Index, origin: Index, count: Size) -> None:
        rows = Tiles(code, count, sink.mr)
        all_tiles = workgroup.share(rows.count, ROWS)
        all_panels = workgroup.share(workgroup.panels, COLUMNS)
        with (
            code.blocks("nc", *all_panels, workgroup.block_panels) as panels,
            code.blocks("kc", *workgroup.k_range, workgroup.kc) as k,
        ):
            block = LoopState(strip, batch, origin, rows, k, panels, all_tiles)
            rhs.begin_block(block)
            row_blocks = code.blocks("mc", *all_tiles, workgroup.block_tiles)
            # The integer recipes have neither kc nor mc.
            is_cache_blocked = workgroup.config["kc"] > 0
            with row_blocks if is_cache_blocked else nullcontext(all_tiles) as tiles:
                block = replace(block, row_tiles=tiles)
                lhs.begin_block(block)
                if workgroup.keeps_panel:
                    rhs.each_panel(block, partial(lhs.each_row_tile, emit=multiply_tile))
                else:
                    lhs.each_row_tile(block, multiply_rows)

    lhs.each_strip(multiply_strip)
