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
from ..gemm.nest import LoopState, RhsSource
from ..gemm.workgroup import TILES_THAT_PREFETCH, Workgroup, packs_ahead
from ..microkernels.base import MicroKernel
from .packing import copy_step, padded_stride, transpose_lines


def reads_constant_panels(dispatch: Dispatch[Matmul], micro: MicroKernel) -> bool:
    packs_rhs = dispatch.config.word("pack") in ("rhs", "both")
    return packs_rhs and packs_ahead(dispatch.operation, micro)


def with_weights_packed(
    function: Function,
    dispatch: Dispatch[Matmul],
    micro: MicroKernel,
    given: Operands,
    run: int = 0,
) -> Operands:
    """Each `run` of a convolution's K is padded to whole words."""
    if not reads_constant_panels(dispatch, micro):
        return given
    operation = dispatch.operation
    tiles = {"n": dispatch.config["nr"]} | ({"k": micro.depth} if micro.depth > 1 else {})
    rhs, dims, outer = given.rhs, operation.operand_dims[1], "bnk" if operation.batched else "nk"
    if run % micro.depth:
        rhs = linalg.reshape(function.weights, rhs, (operation.k // run, run, operation.n))
        dims, outer = "rkn", "nrk"
    panels = linalg.pack(function.weights, rhs, dims, outer, tiles)
    return replace(given, tensors=(given.lhs, panels))


def rhs_source(dispatch: Dispatch[Matmul], workgroup: Workgroup) -> RhsSource:
    if reads_constant_panels(dispatch, workgroup.micro):
        return ConstantPanels(workgroup)
    packs_rhs = dispatch.config.word("pack") in ("rhs", "both")
    return PackedPanels(workgroup) if packs_rhs else MatrixColumns(workgroup)


def _tiles_in_block(workgroup: Workgroup, tile: LoopState) -> int:
    tiles = min(workgroup.block_tiles, tile.row_tiling.max_count)
    return ceil_div(tiles, workgroup.config["gm"] or 1)


class MatrixColumns(RhsSource):
    """Columns that lie side by side are read where they lie."""

    def columns(self, tile: LoopState, k: Index) -> Values:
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

    def _at(self, tile: LoopState, k: Index) -> Buffer:
        return self.packed + (tile.panel - tile.panels[0]) * self.stride + (k - tile.k[0]) * self.nr

    def columns(self, tile: LoopState, k: Index) -> Values:
        return [self.code.load(self._at(tile, k) + at) for at, _ in self.code.split(tile.width)]

    def begin_block(self, tile: LoopState) -> None:
        micro, nr, rhs = self.micro, self.nr, self.workgroup.rhs.in_batch(tile.batch)

        def transpose(tile: LoopState) -> None:
            for at, valid in self.code.split(tile.width):
                lines = [rhs.at(tile.panel * nr + at + line, 0) for line in range(valid)]
                transpose_lines(micro, lines, rhs.k, tile.k, self._at(tile, tile.k[0]) + at, nr)

        def step(k: Index, tile: LoopState) -> None:
            copy_step(micro, rhs, tile.panel * nr, tile.width, nr, k, self._at(tile, k))

        self.code.line("// Pack a block of rhs.")
        if not rhs.k_is_outer:
            self.each_panel(tile, transpose)
            return
        with self.code.loop("k", *tile.k) as k:
            self.each_panel(tile, partial(step, k))

    def prefetch(self, tile: LoopState, k: Index) -> None:
        """Fetch the part of rhs that will be packed in this panel's place: the next block of K, or
        after the last, the start of the next columns. Each iteration covers the steps that match
        its own, and the block's row tiles divide their cache lines among them."""
        if not self.config["preload"]:
            return
        code, workgroup, rhs = self.code, self.workgroup, self.workgroup.rhs.in_batch(tile.batch)
        line, tiles = rhs.buffer.line_length, _tiles_in_block(workgroup, tile)
        is_last = code.divide(tile.k[1], workgroup.k_words)  # This is 0 or 1.
        column = (tile.panel + is_last * workgroup.block_panels) * self.nr
        row = ((1 - is_last) * tile.k[1] + k - tile.k[0]) * self.micro.depth
        # A cache line along K lasts for several iterations, which each take some of the columns.
        steps = tile.unrolling * self.micro.depth
        lines_a_step, iterations = ceil_div(self.nr, line), max(1, line // steps)
        lines = lines_a_step * steps if rhs.k_is_outer else ceil_div(self.nr, iterations)
        count = ceil_div(lines, tiles)
        for each in range(count):
            number = (tile.row_tile - tile.row_tiles[0]) * count + each
            share = code.divide(number * lines, tiles * count)
            if rhs.k_is_outer:
                step, part = code.digits(share, [steps, lines_a_step])
                code.prefetch(rhs.at(column + part * line, row + step), level=2)
            else:
                _, phase = code.digits(code.divide(k - tile.k[0], tile.unrolling), [0, iterations])
                code.prefetch(rhs.at(column + share * iterations + phase, row), level=2)


class ConstantPanels(RhsSource):
    """The weights were packed into panels ahead of time."""

    def at(self, batch: Index, panel: Index, k: Index) -> Buffer:
        workgroup = self.workgroup
        word = (batch * workgroup.panels + panel) * workgroup.k_words + k
        return workgroup.rhs.buffer + word * (self.nr * self.micro.depth)

    def columns(self, tile: LoopState, k: Index) -> Values:
        start, depth = self.at(tile.batch, tile.panel, k), self.micro.depth
        return [self.micro.words(start + at * depth) for at, _ in self.code.split(tile.width)]

    def prefetch(self, tile: LoopState, k: Index) -> None:
        """Fetch the weights that follow this panel's block, in the nest's order. Each row tile
        takes an equal stretch of them, and moves through it by `pace` elements a step."""
        code, workgroup = self.code, self.workgroup
        is_dynamic = not isinstance(tile.row_tiling.count, int)
        tiles, step = _tiles_in_block(workgroup, tile), self.nr * self.micro.depth
        if is_dynamic:  # A few tiles may have to fetch it all.
            tiles = min(tiles, TILES_THAT_PREFETCH.start + 1)
        if tiles not in TILES_THAT_PREFETCH:
            return
        if workgroup.keeps_panel:
            ahead = self.at(tile.batch, tile.panel + 1, tile.k[0])
        else:  # After the last block of K, the division gives 1 and skips to the next columns.
            skipped = code.divide(tile.k[1], workgroup.k_words) * (workgroup.block_panels - 1)
            ahead = self.at(tile.batch, tile.panel + skipped, tile.k[1])
        number, top_pace = tile.row_tile - tile.row_tiles[0], ceil_div(step, tiles)
        pace: Index = top_pace
        if is_dynamic:  # With more tiles at run time, each has a shorter stretch and a slower pace.
            first, stop = tile.row_tiles
            fetchers = code.minimum(code.maximum(stop - first, tiles), step)
            pace = code.divide(fetchers + (step - 1), fetchers)
            number = code.minimum(number, fetchers - 1)
        ahead += (number * min(workgroup.kc, workgroup.k_words) + k - tile.k[0]) * pace
        code.prefetch(ahead, level=2, count=tile.unrolling * top_pace)


class StreamedPanels(ConstantPanels):
    """Each panel is read from end to end, and prefetched `ahead` bytes ahead at each step."""

    def columns(self, tile: LoopState, k: Index) -> Values:
        if ahead := self.config["ahead"]:
            source = self.at(tile.batch, tile.panel, k) + ahead
            self.code.prefetch(source, level=1, count=self.nr * self.micro.depth)
        return super().columns(tile, k)

    def prefetch(self, tile: LoopState, k: Index) -> None:
        pass
