"""Cache blocking around a register tile.

    for each block of nc columns, for each block of kc along K:
        pack that block of rhs into panels of nr columns
        for each block of mc rows:
            pack that block of lhs
            for each tile of mr rows and each panel, in the config's order:
                add their product to the result

A block is packed just before it is used, so it never leaves the cache. Constant weights are
packed ahead of time instead, and each block is prefetched while the one before it is used.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from ....core.arithmetic import ceil_div
from ....core.elements import BYTES
from ....emitters import linalg
from ....emitters.builder import Function
from ....emitters.epilogue import Operands
from ....emitters.loops import Index, Values
from ....emitters.words import CACHE_LINE_BYTES, K_GRANULE, Word
from ....operations.matmul import Matmul
from ...base import Knob
from ...config import Dispatch
from .base import GRID, KR, MR, NR
from .packing import Packer, Range, packs_ahead, words_across
from .workgroup import Matrix, Workgroup

LhsWord = Callable[[int, Index], str]
"""From a row of the register tile and a k to that word of lhs, in every lane."""

# With fewer tiles the processor's own prefetching keeps up; with more, one slow tile is no loss.
_TILES_THAT_PREFETCH = range(3, 65)


NEST_KNOBS = (
    MR,
    NR,
    KR,
    Knob("mc", "a block has {} rows"),
    Knob("nc", "a block has {} columns", is_required=True),
    Knob("kc", "a block is {} deep along K", is_required=True),
    Knob(
        "pack",
        words={
            "lhs": "lhs is packed, and rhs read where it lies",
            "rhs": "rhs is packed, and lhs read where it lies",
            "both": "both operands are packed",
        },
    ),
    Knob("order", words={"nm": "a panel of rhs stays in the nearest cache while the rows pass it"}),
    Knob("prefetch", "the next tile of the result is fetched ahead", highest=1, is_minor=True),
    *GRID,
)


def _reads_panels(dispatch: Dispatch[Matmul]) -> bool:
    return packs_ahead(dispatch.operation) and dispatch.config.word("pack") in ("rhs", "both")


def with_weights_packed(
    function: Function, dispatch: Dispatch[Matmul], given: Operands
) -> Operands:
    if not _reads_panels(dispatch):
        return given
    operation = dispatch.operation
    depth, dims = Word.of(operation.input_type).depth, operation.operand_dims[1]
    tiles = {"n": dispatch.config["nr"]} | ({"k": depth} if depth > 1 else {})
    outer = "b" * operation.batched + "nk"
    panels = linalg.pack(function.weights, given.rhs, dims, outer, tiles)
    return replace(given, tensors=(given.lhs, panels))


@dataclass(frozen=True)
class CacheBlock:
    """Where the loops around the register tile stand."""

    lhs: Matrix
    rhs: Matrix
    batch: Index
    k: Range
    panels: Range
    tiles: Range


class Nest:
    def __init__(self, workgroup: Workgroup, kc: int) -> None:
        """`kc` counts words."""
        self.workgroup, self.code = workgroup, workgroup.code
        self.operation, self.config = operation, config = workgroup.operation, workgroup.config
        self.nr, self.kr, self.kc = config["nr"], config["kr"], kc
        # Tiles differ by at most one row, because a sliver would leave the FMA units idle.
        self.tile_count = ceil_div(operation.m, config["mr"])
        self.mr = ceil_div(operation.m, self.tile_count)
        self.tall_tiles = operation.m - self.tile_count * (self.mr - 1)
        self.block_tiles = ceil_div(config["mc"], config["mr"]) or self.tile_count
        self.block_panels = ceil_div(config["nc"], self.nr)
        self.packs_lhs = config.word("pack") in ("lhs", "both")
        self.reads_panels = _reads_panels(Dispatch(operation, config))
        self.packs_rhs = config.word("pack") in ("rhs", "both") and not self.reads_panels
        # An odd number of cache lines between rows or panels keeps them in different sets.
        line = CACHE_LINE_BYTES // self.code.word.bytes
        self.row_stride = (ceil_div(self.kc, line) | 1) * line
        self.panel_stride = (ceil_div(self.kc * self.nr, line) | 1) * line
        rhs_words = self.packs_rhs * self.block_panels * self.panel_stride
        lhs_words = self.packs_lhs * self.block_tiles * self.mr * self.row_stride
        if lhs_words + rhs_words:
            self.scratch, self.rhs_start = workgroup.scratch(lhs_words + rhs_words)
            self.lhs_start = self.rhs_start + rhs_words
        self.k_range = workgroup.k_range()

    def emit(self) -> None:
        code, workgroup = self.code, self.workgroup
        all_tiles = workgroup.m_range(self.tile_count)
        all_panels = workgroup.n_range(ceil_div(self.operation.n, self.nr))
        with (
            code.loop("batch", *workgroup.batch_range()) as batch,
            code.blocks("nc", *all_panels, self.block_panels) as panels,
            code.blocks("kc", *self.k_range, self.kc) as k,
        ):
            lhs, rhs = workgroup.lhs.in_batch(batch), workgroup.rhs.in_batch(batch)
            block = CacheBlock(lhs, rhs, batch, k, panels, all_tiles)
            if self.packs_rhs:
                self._pack_rhs(block)
            with code.blocks("mc", *all_tiles, self.block_tiles) as tiles:
                block = replace(block, tiles=tiles)
                if self.packs_lhs:
                    self._pack_lhs(block)
                self._sweep(block)

    def _each_tile(self, block: CacheBlock, emit: Callable[[Index, Index, int], None]) -> None:
        """Call `emit` with each tile's number, first row and height."""
        with self.code.loop("tile", *block.tiles) as tile:

            def tall() -> None:
                emit(tile, tile * self.mr, self.mr)

            def short() -> None:
                emit(tile, tile * (self.mr - 1) + self.tall_tiles, self.mr - 1)

            if self.tall_tiles == self.tile_count:
                tall()
            else:
                self.code.branch(tile, self.tall_tiles, tall, short)

    def _each_panel(self, block: CacheBlock, emit: Callable[[Index, int], None]) -> None:
        """Call `emit` with each panel's number and width."""
        with self.code.loop("panel", *block.panels) as panel:
            self.code.by_size(panel, self.operation.n, self.nr, lambda width: emit(panel, width))

    def _packed_panel(self, block: CacheBlock, panel: Index) -> Index:
        return self.rhs_start + (panel - block.panels[0]) * self.panel_stride

    def _packed_tile(self, block: CacheBlock, tile: Index) -> Index:
        return self.lhs_start + (tile - block.tiles[0]) * (self.mr * self.row_stride)

    def _pack_rhs(self, block: CacheBlock) -> None:
        packer, nr = Packer(self.code, block.rhs, self.scratch, block.k), self.nr
        self.code.line("// Pack a block of rhs.")
        if not block.rhs.transposed:
            self._each_panel(
                block,
                lambda panel, width: packer.panel_by_transposing(
                    panel * nr, width, nr, self._packed_panel(block, panel)
                ),
            )
            return
        with self.code.loop("k", *block.k) as k:

            def copy(panel: Index, width: int) -> None:
                to = self._packed_panel(block, panel) + (k - block.k[0]) * nr
                packer.step_across(k, panel * nr, width, nr, to)

            self._each_panel(block, copy)

    def _pack_lhs(self, block: CacheBlock) -> None:
        packer = Packer(self.code, block.lhs, self.scratch, block.k)
        self.code.line("// Pack a block of lhs.")
        if not block.lhs.transposed:
            self._each_tile(
                block,
                lambda tile, row, height: packer.lines(
                    row, height, self._packed_tile(block, tile), self.row_stride
                ),
            )
            return
        with self.code.loop("k", *block.k) as k:

            def copy(tile: Index, row: Index, height: int) -> None:
                to = self._packed_tile(block, tile) + (k - block.k[0]) * self.mr
                packer.step_across(k, row, height, height, to)

            self._each_tile(block, copy)

    def _sweep(self, block: CacheBlock) -> None:
        if self.config.word("order") == "nm":
            self._each_panel(
                block,
                lambda *panel: self._each_tile(
                    block, lambda *tile: self._multiply(block, tile, panel)
                ),
            )
        else:
            self._each_tile(
                block,
                lambda *tile: self._each_panel(
                    block, lambda *panel: self._multiply(block, tile, panel)
                ),
            )

    def _multiply(
        self, block: CacheBlock, rows: tuple[Index, Index, int], columns: tuple[Index, int]
    ) -> None:
        """One register tile, over one block of K."""
        code, result, lanes = self.code, self.workgroup.result, self.code.lanes
        (tile, first_row, height), (panel, width) = rows, columns
        corner = self.workgroup.result_start(block.batch)
        corner += first_row * self.operation.n + panel * self.nr
        vectors = [(lane, min(lanes, width - lane)) for lane in range(0, width, lanes)]
        places = [
            (corner + row * self.operation.n + lane, valid)
            for row in range(height)
            for lane, valid in vectors
        ]

        def sweep(k_range: Range, lhs_word: LhsWord, sums: Values) -> Values:
            def step(k: Index, sums: Values) -> Values:
                rhs = [self._rhs_words(block, panel, k, lane, valid) for lane, valid in vectors]
                totals, updated = iter(sums), []
                for row in range(height):
                    lhs = lhs_word(row, k)
                    updated += [code.multiply_add(lhs, words, next(totals)) for words in rhs]
                return updated

            def unrolled(k: Index, sums: Values) -> Values:
                if self.reads_panels:
                    self._prefetch_next_weights(block, tile, panel, k)
                for offset in range(self.kr):
                    sums = step(k + offset, sums)
                return sums

            start, stop = k_range
            ragged = self.workgroup.k_words % self.kr or K_GRANULE % self.kr or self.kc % self.kr
            is_known = isinstance(stop - start, int)
            whole = stop
            if ragged or is_known:
                whole = start + code.divide(stop - start, self.kr) * self.kr
            sums = code.carry("k", (start, whole, self.kr), sums, code.register, unrolled)
            return code.carry("k", (whole, stop, 1), sums, code.register, step)

        def earlier_sums() -> Values:
            return [
                code.convert(
                    code.load(result, at, valid, lanes), lanes, result.element, code.word.element
                )
                for at, valid in places
            ]

        code.line(f"// A register tile of {height}x{width}.")
        zeros = [code.zeros(lanes, code.word.element)] * len(places)
        if self.config["prefetch"]:
            self._prefetch_next_tile(corner, height, width)
        sums = code.choose((self.k_range[0], block.k[0]), code.register, earlier_sums, zeros)
        sums = self.over_k(block, rows, sums, sweep)
        sums = [code.convert(total, lanes, code.word.element, result.element) for total in sums]

        def store() -> None:
            for total, (at, valid) in zip(sums, places, strict=True):
                code.store(total, result, at, valid, lanes)

        def finish() -> None:
            apply, first_column = partial(self.workgroup.finish, block.batch), panel * self.nr
            if self.workgroup.epilogue.is_light:
                for total, (row, (lane, valid)) in zip(
                    sums, product(range(height), vectors), strict=True
                ):
                    apply(first_row + row, first_column + lane, valid, total)
                return
            store()  # An activation needs the registers that the tile holds.
            with code.loop("row", first_row, first_row + height) as each_row:
                for lane, valid in vectors:
                    apply(each_row, first_column + lane, valid)

        if self.workgroup.epilogue.steps:
            code.branch(block.k[1], self.workgroup.k_words, store, finish)
        else:
            store()

    def over_k(
        self,
        block: CacheBlock,
        rows: tuple[Index, Index, int],
        sums: Values,
        sweep: Callable[[Range, LhsWord, Values], Values],
    ) -> Values:
        """Add a tile's terms in this block of K to `sums`."""
        tile, first_row, _ = rows
        return sweep(block.k, partial(self._lhs_word, block, tile, first_row), sums)

    def _weights_at(self, block: CacheBlock, panel: Index, k: Index) -> Index:
        """Where word `k` of a panel that was packed ahead of time is."""
        panels, k_words = ceil_div(self.operation.n, self.nr), self.workgroup.k_words
        return ((block.batch * panels + panel) * k_words + k) * (self.nr * self.code.word.depth)

    def _prefetch_next_weights(
        self, block: CacheBlock, tile: Index, panel: Index, k: Index
    ) -> None:
        """Each tile fetches a share of what will be read after this panel."""
        tiles = ceil_div(min(self.block_tiles, self.tile_count), self.config["gm"] or 1)
        if tiles not in _TILES_THAT_PREFETCH:
            return
        code, k_words, buffer = self.code, self.workgroup.k_words, block.rhs.buffer
        if self.config.word("order") == "nm":
            ahead = self._weights_at(block, panel + 1, block.k[0])
        else:
            is_last = code.divide(block.k[1], k_words)
            ahead = self._weights_at(block, panel, block.k[1])
            ahead += is_last * ((self.block_panels - 1) * k_words * self.nr * code.word.depth)
        stride = ceil_div(self.nr * code.word.depth, tiles)
        ahead += ((tile - block.tiles[0]) * min(self.kc, k_words) + k - block.k[0]) * stride
        for offset in range(0, self.kr * stride, CACHE_LINE_BYTES // BYTES[buffer.element]):
            code.prefetch(buffer, ahead + offset, level=2)

    def _rhs_words(self, block: CacheBlock, panel: Index, k: Index, lane: int, valid: int) -> str:
        code = self.code
        if self.reads_panels:
            at = self._weights_at(block, panel, k) + lane * code.word.depth
            return code.words_along_k(
                block.rhs.buffer, at, code.lanes * code.word.depth, code.lanes
            )
        if self.packs_rhs:
            at = self._packed_panel(block, panel) + (k - block.k[0]) * self.nr + lane
            return code.load(self.scratch, at, code.lanes, code.lanes)
        first = panel * self.nr + lane
        return words_across(code, block.rhs, first, k, valid, code.lanes, code.word.depth)

    def _lhs_word(
        self, block: CacheBlock, tile: Index, first_row: Index, row: int, k: Index
    ) -> str:
        if not self.packs_lhs:
            return self.code.splat(block.lhs.buffer, block.lhs.at(first_row + row, k))
        k -= block.k[0]
        offset = k * self.mr + row if block.lhs.transposed else k + row * self.row_stride
        return self.code.splat(self.scratch, self._packed_tile(block, tile) + offset)

    def _prefetch_next_tile(self, corner: Index, height: int, width: int) -> None:
        """Fetch the part of the result that comes next, while this one is computed."""
        result, n = self.workgroup.result, self.operation.n
        ahead = height * n if self.config.word("order") == "nm" else self.nr
        line = CACHE_LINE_BYTES // BYTES[result.element]
        for row in range(height):
            for lane in range(0, width, line):
                self.code.prefetch(result, corner + ahead + row * n + lane + line - 1, level=1)
