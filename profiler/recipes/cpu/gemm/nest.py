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
from dataclasses import replace
from functools import partial
from itertools import product
from math import gcd

from ....core.arithmetic import ceil_div
from ....core.sizes import Size, highest, lowest, ranged
from ....emitters import linalg
from ....emitters.builder import Function, Index
from ....emitters.epilogue import Operands
from ....emitters.loops import Values
from ....emitters.words import CACHE_LINE_BYTES, K_GRANULE, Word
from ....operations.matmul import Matmul
from ...base import Knob
from ...config import Dispatch
from .base import GRID, KR, MR, NR
from .packing import Packer, Range, packs_ahead, words_across
from .prefetching import Prefetcher
from .tiles import CacheBlock, Tile, Tiles
from .workgroup import Matrix, Workgroup

LhsWord = Callable[[int, Index], str]
"""From a row of the register tile and a k to that word of lhs, in every lane."""
Sweep = Callable[[Range, LhsWord, Values], Values]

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
    Knob(
        "prefetch",
        "the next tiles of lhs and the result are fetched ahead",
        highest=1,
        is_minor=True,
    ),
    Knob(
        "preload", "the next block of rhs is fetched before it is packed", highest=1, is_minor=True
    ),
    *GRID,
)


def reads_panels(dispatch: Dispatch[Matmul]) -> bool:
    return packs_ahead(dispatch.operation) and dispatch.config.word("pack") in ("rhs", "both")


def with_weights_packed(
    function: Function, dispatch: Dispatch[Matmul], given: Operands
) -> Operands:
    if not reads_panels(dispatch):
        return given
    operation = dispatch.operation
    depth, dims = Word.of(operation.input_type).depth, operation.operand_dims[1]
    tiles = {"n": dispatch.config["nr"]} | ({"k": depth} if depth > 1 else {})
    outer = "bnk" if operation.batched else "nk"
    panels = linalg.pack(function.weights, given.rhs, dims, outer, tiles)
    return replace(given, tensors=(given.lhs, panels))


class Nest:
    prefetches_lhs = True

    def __init__(self, workgroup: Workgroup, kc: int) -> None:
        """`kc` counts words."""
        self.workgroup, self.code = workgroup, workgroup.code
        self.operation, self.config = operation, config = workgroup.operation, workgroup.config
        self.mr, self.nr, self.kr, self.kc = config["mr"], config["nr"], config["kr"], kc
        self.block_tiles = ceil_div(config["mc"] or operation.m, self.mr)
        self.block_panels = ceil_div(config["nc"], self.nr)
        self.packs_lhs = config.word("pack") in ("lhs", "both")
        self.reads_panels = reads_panels(Dispatch(operation, config))
        self.packs_rhs = config.word("pack") in ("rhs", "both") and not self.reads_panels
        # An odd number of cache lines between rows or panels keeps them in different sets.
        line = CACHE_LINE_BYTES // self.code.word.bytes
        self.row_stride = (ceil_div(self.kc, line) | 1) * line
        self.panel_stride = (ceil_div(self.kc * self.nr, line) | 1) * line
        rhs_words = self.block_panels * self.panel_stride if self.packs_rhs else 0
        lhs_words = self.block_tiles * self.mr * self.row_stride if self.packs_lhs else 0
        if lhs_words + rhs_words:
            self.scratch, self.rhs_start = workgroup.scratch(lhs_words + rhs_words)
            self.lhs_start = self.rhs_start + rhs_words
        self.k_range = workgroup.k_range()

    def emit(self) -> None:
        code, workgroup = self.code, self.workgroup
        with code.loop("batch", *workgroup.batch_range()) as batch:
            lhs, m, strip = workgroup.lhs.in_batch(batch), workgroup.m, self.config["strip"]
            if not strip or highest(m) <= strip:
                self.multiply_rows(lhs, batch, 0, m)
                return
            strips = code.ceil_divide(m, strip)
            with code.loop("strip", 0, strips) as number:
                first, stop = (code.divide(each * m, strips) for each in (number, number + 1))
                count = ranged(code.index(stop - first), min(lowest(m), (strip + 1) // 2), strip)
                self.multiply_rows(replace(lhs, start=lhs.at(first, 0)), batch, first, count)

    def multiply_rows(self, lhs: Matrix, batch: Index, origin: Index, count: Size) -> None:
        code, workgroup = self.code, self.workgroup
        rows = Tiles(code, count, self.mr)
        all_tiles = workgroup.m_range(rows.count)
        all_panels = workgroup.n_range(ceil_div(self.operation.n, self.nr))
        with (
            code.blocks("nc", *all_panels, self.block_panels) as panels,
            code.blocks("kc", *self.k_range, self.kc) as k,
        ):
            rhs = workgroup.rhs.in_batch(batch)
            block = CacheBlock(lhs, rhs, batch, origin, rows, k, panels, all_tiles)
            if self.packs_rhs:
                self._pack_rhs(block)
            with code.blocks("mc", *all_tiles, self.block_tiles) as tiles:
                block = replace(block, tiles=tiles)
                if self.packs_lhs:
                    self.pack_lhs(block)
                self._sweep(block)

    def _each_panel(self, block: CacheBlock, emit: Callable[[Index, int], None]) -> None:
        """Call `emit` with each panel's number and width."""
        with self.code.loop("panel", *block.panels) as panel:
            self.code.by_size(panel, self.operation.n, self.nr, lambda width: emit(panel, width))

    def _packed_panel(self, block: CacheBlock, panel: Index) -> Index:
        return self.rhs_start + (panel - block.panels[0]) * self.panel_stride

    def packed_tile(self, block: CacheBlock, tile: Index) -> Index:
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

    def pack_lhs(self, block: CacheBlock) -> None:
        packer = Packer(self.code, block.lhs, self.scratch, block.k)
        self.code.line("// Pack a block of lhs.")
        if not block.lhs.transposed:
            block.rows.each(
                block.tiles,
                lambda tile, row, height: packer.lines(
                    row, height, self.packed_tile(block, tile), self.row_stride
                ),
            )
            return
        with self.code.loop("k", *block.k) as k:

            def copy(tile: Index, row: Index, height: int) -> None:
                to = self.packed_tile(block, tile) + (k - block.k[0]) * block.rows.tallest
                packer.step_across(k, row, height, height, to)

            block.rows.each(block.tiles, copy)

    def _sweep(self, block: CacheBlock) -> None:
        each_tile, each_panel = (
            partial(block.rows.each, block.tiles),
            partial(self._each_panel, block),
        )
        if self.config.word("order") == "nm":
            each_panel(lambda *panel: each_tile(lambda *rows: self._multiply(block, rows, panel)))
        else:
            each_tile(lambda *rows: each_panel(lambda *panel: self._multiply(block, rows, panel)))

    def _multiply(
        self, block: CacheBlock, rows: tuple[Index, Index, int], columns: tuple[Index, int]
    ) -> None:
        """One register tile, over one block of K."""
        code, workgroup, lanes, tile = (
            self.code,
            self.workgroup,
            self.code.lanes,
            Tile(*rows, *columns),
        )
        result, n, vectors = workgroup.result, self.operation.n, workgroup.vectors(tile.width)
        corner = workgroup.result_start(block.batch) + (block.origin + tile.first_row) * n
        corner += tile.panel * self.nr
        places = [
            (corner + row * n + at, valid) for row in range(tile.height) for at, valid in vectors
        ]
        kr = self.kr if block.rows.is_common(tile.height) else gcd(self.kr, 2)

        def sweep(k_range: Range, lhs_word: LhsWord, sums: Values) -> Values:
            def step(k: Index, sums: Values) -> Values:
                rhs = [self.rhs_words(block, tile.panel, k, lane, valid) for lane, valid in vectors]
                return code.multiply_tile(lambda row: lhs_word(row, k), rhs, sums)

            is_whole = not (workgroup.k_words % kr or K_GRANULE % kr or self.kc % kr)

            prefetch = partial(
                self._prefetch, Prefetcher(workgroup, self.kc, block, tile, kr), corner
            )
            return code.along_k(k_range, kr, sums, step, prefetch, is_whole)

        def earlier_sums() -> Values:
            loaded = (code.load(result, at, valid, lanes) for at, valid in places)
            return [code.convert(each, lanes, result.element, code.word.element) for each in loaded]

        def store() -> None:
            for total, (at, valid) in zip(sums, places, strict=True):
                code.store(total, result, at, valid, lanes)

        code.line(f"// A register tile of {tile.height}x{tile.width}.")
        zeros = [code.zeros(lanes, code.word.element)] * len(places)
        sums = code.choose((self.k_range[0], block.k[0]), code.register, earlier_sums, zeros)
        sums = self.over_k(block, tile, sums, sweep)
        sums = [code.convert(total, lanes, code.word.element, workgroup.element) for total in sums]
        if workgroup.epilogue.steps:
            code.branch(
                block.k[1], workgroup.k_words, store, partial(self._finish, block, tile, sums)
            )
        else:
            store()

    def _finish(self, block: CacheBlock, tile: Tile, sums: Values) -> None:
        workgroup, first_row, column = (
            self.workgroup,
            block.origin + tile.first_row,
            tile.panel * self.nr,
        )
        if not workgroup.epilogue.is_light or not block.rows.is_common(tile.height):
            workgroup.finish_tile(
                (block.batch, first_row, column), tile.width, sums, self.mr * self.nr
            )
            return
        places = product(range(tile.height), workgroup.vectors(tile.width))
        for total, (row, (lane, valid)) in zip(sums, places, strict=True):
            workgroup.finish(block.batch, first_row + row, column + lane, valid, total)

    def over_k(self, block: CacheBlock, tile: Tile, sums: Values, sweep: Sweep) -> Values:
        """Add a tile's terms in this block of K to `sums`."""
        return sweep(block.k, partial(self._lhs_word, block, tile), sums)

    def weights_at(self, batch: Index, panel: Index, k: Index) -> Index:
        """Where word `k` of a panel that was packed ahead of time is."""
        panels, k_words = ceil_div(self.operation.n, self.nr), self.workgroup.k_words
        return ((batch * panels + panel) * k_words + k) * (self.nr * self.code.word.depth)

    def packed_weights(self, batch: Index, panel: Index, k: Index, lane: int) -> str:
        code, at = self.code, self.weights_at(batch, panel, k) + lane * self.code.word.depth
        return code.words_along_k(
            self.workgroup.rhs.buffer, at, code.lanes * code.word.depth, code.lanes
        )

    def _prefetch(self, prefetcher: Prefetcher, corner: Index, k: Index) -> None:
        if self.reads_panels:
            prefetcher.weights(self.weights_at, k)
        elif self.packs_rhs and self.config["preload"]:
            prefetcher.rhs(k)
        if self.config["prefetch"]:
            prefetcher.result(corner, k)
            if self.prefetches_lhs:
                prefetcher.lhs(k)

    def rhs_words(self, block: CacheBlock, panel: Index, k: Index, lane: int, valid: int) -> str:
        code = self.code
        if self.reads_panels:
            return self.packed_weights(block.batch, panel, k, lane)
        if self.packs_rhs:
            at = self._packed_panel(block, panel) + (k - block.k[0]) * self.nr + lane
            return code.load(self.scratch, at, code.lanes, code.lanes)
        first = panel * self.nr + lane
        return words_across(code, block.rhs, first, k, valid, code.lanes, code.word.depth)

    def _lhs_word(self, block: CacheBlock, tile: Tile, row: int, k: Index) -> str:
        if not self.packs_lhs:
            return self.code.splat(block.lhs.buffer, block.lhs.at(tile.first_row + row, k))
        k -= block.k[0]
        offset = k * block.rows.tallest + row if block.lhs.transposed else k + row * self.row_stride
        return self.code.splat(self.scratch, self.packed_tile(block, tile.number) + offset)
