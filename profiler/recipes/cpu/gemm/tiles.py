"""Cutting rows into register tiles, and where one of those stands."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ....core.arithmetic import ceil_div
from ....core.sizes import Size, highest, lowest
from ....emitters.builder import Index
from ....emitters.loops import Loops
from .packing import Range
from .workgroup import Matrix


class Tiles:
    """They differ by at most one row, because a sliver would leave the FMA units idle.

    Where the rows are known only at run time, there is code for every height up to `tallest`.
    """

    def __init__(self, code: Loops, rows: Size, tallest: int) -> None:
        self._code, self._rows = code, rows
        self.count = code.ceil_divide(rows, tallest)
        self.most = ceil_div(highest(rows), tallest)
        is_static = isinstance(rows, int)
        self.tallest = (
            ceil_div(highest(rows), self.most) if is_static else min(tallest, highest(rows))
        )
        self._shortest = lowest(rows) // ceil_div(lowest(rows), tallest)

    def each(self, span: tuple[Index, Index], emit: Callable[[Index, Index, int], None]) -> None:
        """Call `emit` with each tile's number, first row and height."""
        code = self._code
        short = code.divide(self._rows, self.count)
        tall_tiles = self._rows - short * self.count
        with code.loop("tile", *span) as tile:
            if tall_tiles == 0 and isinstance(short, int):
                emit(tile, tile * short, short)
            elif isinstance(short, int):
                tall = partial(emit, tile, tile * (short + 1), short + 1)
                code.branch(
                    tile, tall_tiles, tall, partial(emit, tile, tile * short + tall_tiles, short)
                )
            else:
                taller_before = code.minimum(tile, tall_tiles)
                height = short + code.minimum(tile + 1, tall_tiles) - taller_before
                lowest_height = min(self._shortest, (self.tallest + 1) // 2)
                heights = range(lowest_height, self.tallest + 1)
                code.switch(height, heights, partial(emit, tile, tile * short + taller_before))

    def is_common(self, height: int) -> bool:
        """Only a few rows have the other heights, so those get compact code."""
        return height >= self.tallest - 1


@dataclass(frozen=True)
class CacheBlock:
    """Where the loops around the register tile stand."""

    lhs: Matrix
    rhs: Matrix
    batch: Index
    origin: Index
    """The result's row that the first of `rows` is."""
    rows: Tiles
    k: Range
    panels: Range
    tiles: Range


@dataclass(frozen=True)
class Tile:
    number: Index
    first_row: Index
    height: int
    panel: Index
    width: int
