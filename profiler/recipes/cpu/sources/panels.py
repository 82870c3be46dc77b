"""Sources for rhs, which is read in panels of nr columns."""

from dataclasses import replace
from functools import partial

from ....core.arithmetic import ceil_div
from ....emitters import linalg
from ....emitters.builder import Function, Index
from ....emitters.epilogue import Operands
from ....emitters.loops import Values
from ....emitters.vectors import Buffer
from ....operations.matmul import Matmul
from ...config import Dispatch
from ..gemm.nest import RhsSource, Tile
from ..gemm.space import TILES_THAT_PREFETCH, packs_ahead
from ..gemm.workgroup import Workgroup
from ..microkernels.base import MicroKernel
from .packing import copy_step, padded_stride, transpose_lines


def reads_constant_panels(dispatch: Dispatch[Matmul], micro: MicroKernel) -> bool:
    packs_rhs = dispatch.config.word("pack") in ("rhs", "both")
    return packs_rhs and packs_ahead(dispatch.operation, micro)


def with_weights_packed(
    function: Function, dispatch: Dispatch[Matmul], micro: MicroKernel, given: Operands
) -> Operands:
    if not reads_constant_panels(dispatch, micro):
        return given
    operation = dispatch.operation
    tiles = {"n": dispatch.config["nr"]} | ({"k": micro.depth} if micro.depth > 1 else {})
    outer = "bnk" if operation.batched else "nk"
    panels = linalg.pack(function.weights, given.rhs, operation.operand_dims[1], outer, tiles)
    return replace(given, tensors=(given.lhs, panels))


def rhs_source(dispatch: Dispatch[Matmul], workgroup: Workgroup) -> RhsSource:
    if reads_constant_panels(dispatch, workgroup.micro):
        return ConstantPanels(workgroup)
    packs_rhs = dispatch.config.word("pack") in ("rhs", "both")
    return PackedPanels(workgroup) if packs_rhs else MatrixColumns(workgroup)


def _tiles_in_block(workgroup: Workgroup, tile: Tile) -> int:
    return ceil_div(min(workgroup.block_tiles, tile.rows.most), workgroup.config["gm"] or 1)


class MatrixColumns(RhsSource):
    """Columns that lie side by side are read where they lie."""

    def columns(self, tile: Tile, k: Index) -> Values:
        rhs, depth = self.workgroup.rhs.in_batch(tile.batch), self.micro.depth
        steps = [rhs.at(tile.panel * self.nr, k * depth + step) for step in range(depth)]
        vectors = self.code.split(tile.width)
        return [self.micro.words_across([s + at for s in steps], valid) for at, valid in vectors]


class PackedPanels(RhsSource):
    """Each cache block of rhs is copied into panels."""

    def __init__(self, workgroup: Workgroup) -> None:
        super().__init__(workgroup)
        self.stride = padded_stride(self.micro, workgroup.kc * self.nr)
        self.packed = workgroup.scratch(workgroup.block_panels * self.stride)

    def _at(self, tile: Tile, k: Index) -> Buffer:
        return self.packed + (tile.panel - tile.panels[0]) * self.stride + (k - tile.k[0]) * self.nr

    def columns(self, tile: Tile, k: Index) -> Values:
        return [self.code.load(self._at(tile, k) + at) for at, _ in self.code.split(tile.width)]

    def begin_block(self, tile: Tile) -> None:
        micro, nr, rhs = self.micro, self.nr, self.workgroup.rhs.in_batch(tile.batch)

        def transpose(tile: Tile) -> None:
            for at, valid in self.code.split(tile.width):
                lines = [rhs.at(tile.panel * nr + at + line, 0) for line in range(valid)]
                transpose_lines(micro, lines, rhs.k, tile.k, self._at(tile, tile.k[0]) + at, nr)

        def step(k: Index, tile: Tile) -> None:
            copy_step(micro, rhs, tile.panel * nr, tile.width, nr, k, self._at(tile, k))

        self.code.line("// Pack a block of rhs.")
        if not rhs.transposed:
            self.each_panel(tile, transpose)
            return
        with self.code.loop("k", *tile.k) as k:
            self.each_panel(tile, partial(step, k))

    def prefetch(self, tile: Tile, k: Index) -> None:
        """Each tile fetches a share of what will be packed in this panel's place."""
        if not self.config["preload"]:
            return
        code, workgroup, rhs = self.code, self.workgroup, self.workgroup.rhs.in_batch(tile.batch)
        line, tiles = rhs.buffer.line_length, _tiles_in_block(workgroup, tile)
        is_last = code.divide(tile.k[1], workgroup.k_words)
        column = (tile.panel + is_last * workgroup.block_panels) * self.nr
        row = ((1 - is_last) * tile.k[1] + k - tile.k[0]) * self.micro.depth
        # Lines that run along K last for several turns, which share the columns out.
        steps = tile.unrolling * self.micro.depth
        across, turns = ceil_div(self.nr, line), max(1, line // steps)
        lines = across * steps if rhs.transposed else ceil_div(self.nr, turns)
        count = ceil_div(lines, tiles)
        for each in range(count):
            number = (tile.number - tile.tiles[0]) * count + each
            share = code.divide(number * lines, tiles * count)
            if rhs.transposed:
                step, part = code.digits(share, [steps, across])
                code.prefetch(rhs.at(column + part * line, row + step), level=2)
            else:
                turn = code.digits(code.divide(k - tile.k[0], tile.unrolling), [1, turns])[1]
                code.prefetch(rhs.at(column + share * turns + turn, row), level=2)


class ConstantPanels(RhsSource):
    """The weights were packed into panels ahead of time."""

    def at(self, batch: Index, panel: Index, k: Index) -> Buffer:
        workgroup = self.workgroup
        word = (batch * workgroup.panels + panel) * workgroup.k_words + k
        return workgroup.rhs.buffer + word * (self.nr * self.micro.depth)

    def columns(self, tile: Tile, k: Index) -> Values:
        start, depth = self.at(tile.batch, tile.panel, k), self.micro.depth
        return [self.micro.words(start + at * depth) for at, _ in self.code.split(tile.width)]

    def prefetch(self, tile: Tile, k: Index) -> None:
        """Each tile fetches a share of what will be read after this panel."""
        code, workgroup, is_dynamic = self.code, self.workgroup, type(tile.rows.count) is not int
        tiles, step = _tiles_in_block(workgroup, tile), self.nr * self.micro.depth
        if is_dynamic:  # A few tiles may have to fetch it all.
            tiles = min(tiles, TILES_THAT_PREFETCH.start + 1)
        if tiles not in TILES_THAT_PREFETCH:
            return
        if workgroup.keeps_panel:
            ahead = self.at(tile.batch, tile.panel + 1, tile.k[0])
        else:
            skipped = code.divide(tile.k[1], workgroup.k_words) * (workgroup.block_panels - 1)
            ahead = self.at(tile.batch, tile.panel + skipped, tile.k[1])
        number, fastest = tile.number - tile.tiles[0], ceil_div(step, tiles)
        pace: Index = fastest
        if is_dynamic:  # More tiles go slower, and ask for lines twice.
            sharing = code.minimum(code.maximum(tile.tiles[1] - tile.tiles[0], tiles), step)
            pace = code.divide(sharing + (step - 1), sharing)
            number = code.minimum(number, sharing - 1)
        ahead += (number * min(workgroup.kc, workgroup.k_words) + k - tile.k[0]) * pace
        code.prefetch(ahead, level=2, count=tile.unrolling * fastest)


class StreamedPanels(ConstantPanels):
    """Each panel is read from end to end, and prefetched `ahead` bytes ahead at each step."""

    def columns(self, tile: Tile, k: Index) -> Values:
        if ahead := self.config["ahead"]:
            source = self.at(tile.batch, tile.panel, k) + ahead
            self.code.prefetch(source, level=1, count=self.nr * self.micro.depth)
        return super().columns(tile, k)

    def prefetch(self, tile: Tile, k: Index) -> None:
        pass
