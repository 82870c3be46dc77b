"""Cutting rows into register tiles."""

from collections.abc import Callable
from functools import partial

from ....core.arithmetic import ceil_div
from ....core.sizes import Size, highest, lowest
from ....emitters.builder import Index
from ....emitters.loops import Loops, Range


class Tiles:
    """Tiles differ by at most one row, because a sliver would leave the FMA units idle.

    Where the rows are known only at run time, there is code for every height up to `tallest`.
    """

    def __init__(self, code: Loops, rows: Size, tallest: int) -> None:
        self._code, self._rows = code, rows
        self.count = code.ceil_divide(rows, tallest)
        self.max_count = ceil_div(highest(rows), tallest)
        even = ceil_div(highest(rows), self.max_count)
        self.tallest = even if isinstance(rows, int) else min(tallest, highest(rows))
        self._shortest = lowest(rows) // ceil_div(lowest(rows), tallest)

    def each(self, span: Range, emit: Callable[[Index, Index, int], None]) -> None:
        """Call `emit` with each tile's number, first row and height."""
        code = self._code
        short = code.divide(self._rows, self.count)
        tall_tiles = self._rows - short * self.count
        with code.loop("tile", *span) as tile:
            if tall_tiles == 0 and isinstance(short, int):
                emit(tile, tile * short, short)
            elif isinstance(short, int):
                tall = partial(emit, tile, tile * (short + 1), short + 1)
                other = partial(emit, tile, tile * short + tall_tiles, short)
                code.branch(tile, tall_tiles, tall, other)
            else:
                taller_before = code.minimum(tile, tall_tiles)
                height = short + code.minimum(tile + 1, tall_tiles) - taller_before
                lowest_height = min(self._shortest, (self.tallest + 1) // 2)
                heights = range(lowest_height, self.tallest + 1)
                code.switch(height, heights, partial(emit, tile, tile * short + taller_before))

    def first_row(self, tile: Index) -> Index:
        short = self._code.divide(self._rows, self.count)
        return tile * short + self._code.minimum(tile, self._rows - short * self.count)

    def is_common(self, height: int) -> bool:
        """Tell whether this is one of the two tallest heights. Shorter ones need a small M."""
        return height >= self.tallest - 1
