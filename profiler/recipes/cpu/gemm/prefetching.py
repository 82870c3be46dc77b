"""What a register tile asks for ahead of time, a little in each turn of its inner loop.

All at once, the requests would hold up the loads of the operands.
"""

from collections.abc import Callable
from itertools import product

from ....core.arithmetic import ceil_div
from ....core.elements import BYTES
from ....emitters.builder import Index
from ....emitters.vectors import Buffer
from ....emitters.words import CACHE_LINE_BYTES
from .tiles import CacheBlock, Tile
from .workgroup import Workgroup

# With fewer tiles the processor's own prefetching keeps up; with more, one slow tile is no loss.
TILES_THAT_PREFETCH = range(3, 65)


def _line(buffer: Buffer) -> int:
    return CACHE_LINE_BYTES // BYTES[buffer.element]


class Prefetcher:
    """Each method is called with the turn's first word of K. A turn has `kr`, and a block `kc`."""

    def __init__(
        self, workgroup: Workgroup, kc: int, block: CacheBlock, tile: Tile, kr: int
    ) -> None:
        self.workgroup, self.code, config = workgroup, workgroup.code, workgroup.config
        self.block, self.tile, self.kr, self.kc = block, tile, kr, min(kc, workgroup.k_words)
        self.nr, self.panels = config["nr"], ceil_div(config["nc"], config["nr"])
        self.keeps_panel = config.word("order") == "nm"
        most = ceil_div(config["mc"] or workgroup.operation.m, config["mr"])
        self.tiles = ceil_div(min(most, block.rows.most), config["gm"] or 1)
        self.number = tile.number - block.tiles[0]

    def weights(self, weights_at: Callable[[Index, Index, Index], Index], k: Index) -> None:
        """Each tile fetches a share of what will be read after this panel."""
        code, block, tiles, k_words = self.code, self.block, self.tiles, self.workgroup.k_words
        if not isinstance(block.rows.count, int):  # A few tiles may have to fetch it all.
            tiles = min(tiles, TILES_THAT_PREFETCH.start + 1)
        if tiles not in TILES_THAT_PREFETCH:
            return
        step, number = self.nr * code.word.depth, self.number
        if self.keeps_panel:
            ahead = weights_at(block.batch, self.tile.panel + 1, block.k[0])
        else:
            ahead = weights_at(block.batch, self.tile.panel, block.k[1])
            ahead += code.divide(block.k[1], k_words) * ((self.panels - 1) * k_words * step)
        pace: Index = (fastest := ceil_div(step, tiles))
        if not isinstance(block.rows.count, int):  # More tiles go slower, and ask for lines twice.
            sharing = code.minimum(code.maximum(block.tiles[1] - block.tiles[0], tiles), step)
            pace = code.divide(sharing + (step - 1), sharing)
            number = code.minimum(number, sharing - 1)
        ahead += (number * self.kc + k - block.k[0]) * pace
        for offset in range(0, self.kr * fastest, _line(block.rhs.buffer)):
            code.prefetch(block.rhs.buffer, ahead + offset, level=2)

    def rhs(self, k: Index) -> None:
        """Each tile fetches a share of what will be packed in this panel's place."""
        code, block, rhs, line = self.code, self.block, self.block.rhs, _line(self.block.rhs.buffer)
        is_last, depth = code.divide(block.k[1], self.workgroup.k_words), code.word.depth
        column = (self.tile.panel + is_last * self.panels) * self.nr
        row = ((1 - is_last) * block.k[1] + k - block.k[0]) * depth
        # Lines that run along K last for several turns, which share the columns out.
        steps = self.kr * depth
        across, turns = ceil_div(self.nr, line), max(1, line // steps)
        lines = across * steps if rhs.transposed else ceil_div(self.nr, turns)
        count = ceil_div(lines, self.tiles)
        for each in range(count):
            share = code.divide((self.number * count + each) * lines, self.tiles * count)
            if rhs.transposed:
                step, part = code.digits(share, [steps, across])
                at = rhs.at(column + part * line, row + step)
            else:
                turn = code.digits(code.divide(k - block.k[0], self.kr), [1, turns])[1]
                at = rhs.at(column + share * turns + turn, row)
            code.prefetch(rhs.buffer, at, level=2)

    def result(self, corner: Index, k: Index) -> None:
        """A row or so of the next tile."""
        code, tile, result, n = (
            self.code,
            self.tile,
            self.workgroup.result,
            self.workgroup.operation.n,
        )
        ahead, line = tile.height * n if self.keeps_panel else self.nr, _line(result)
        rows = ceil_div(tile.height, max(1, self.kc // self.kr))
        first = code.minimum(code.divide(k - self.block.k[0], self.kr) * rows, tile.height - rows)
        for row, lane in product(range(rows), range(0, tile.width, line)):
            code.prefetch(result, corner + ahead + (first + row) * n + lane + line - 1, level=1)

    def lhs(self, k: Index) -> None:
        """Each panel fetches its share of the next tile's rows."""
        code, block, tile = self.code, self.block, self.tile
        if block.lhs.transposed or self.keeps_panel:
            return
        rows = ceil_div(tile.height, self.panels)
        first = code.minimum((tile.panel - block.panels[0]) * rows, tile.height - rows)
        for row in range(rows):
            at = block.lhs.at(tile.first_row + tile.height + first + row, k * code.word.depth)
            code.prefetch(block.lhs.buffer, at, level=2)
