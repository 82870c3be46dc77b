"""A product's operands, its cache blocks, and the share of it that one workgroup has."""

from dataclasses import dataclass, replace

from ....core.arithmetic import ceil_div, round_up
from ....core.sizes import Shape, Size, highest, lowest, ranged
from ....core.target import Target
from ....emitters import linalg
from ....emitters.builder import Function, Index, Tensor
from ....emitters.epilogue import Operands
from ....emitters.loops import Range
from ....emitters.vectors import Buffer
from ....operations.conv import Conv
from ....operations.product import Product
from ....operations.window import Sliding
from ...config import Config, Dispatch
from ..loop_kernel import LoopKernel
from ..microkernels.base import MicroKernel
from ..sharing import Axis, Sharing

# Blocks and slices of K are multiples of this many words, so that packing, which moves several
# words at a time, meets a ragged end only where K itself ends.
K_GRANULE = 4
_SLICES, BATCH, ROWS, COLUMNS = range(4)
# Fetching or packing rhs takes about as long as this many rows do, and lhs as this many columns.
_ROWS_OF_RHS, _COLUMNS_OF_LHS = 12, 24
_FEW_ROWS = 32
# Software prefetching pays only for this many row tiles. More amortise the first one's misses.
TILES_THAT_PREFETCH = range(3, 65)


@dataclass(frozen=True)
class Matrix:
    """An input has `extent` lines (rows of lhs, columns of rhs), each `k` elements long."""

    buffer: Buffer
    extent: Size
    k: int
    k_is_outer: bool  # If so, the lines lie side by side in memory.

    def at(self, line: Index, k: Index) -> Buffer:
        return self.buffer + (k * self.extent + line if self.k_is_outer else line * self.k + k)

    def in_batch(self, batch: Index) -> "Matrix":
        return replace(self, buffer=self.buffer + batch * (self.extent * self.k))


def packs_ahead(operation: Product, micro: MicroKernel) -> bool:
    """Tell whether rhs is read from panels that were made ahead of time.

    Those keep their type, so narrow ones are widened at each use: good only for a few rows.
    """
    is_cheap = operation.input_type == micro.rhs or lowest(operation.size("m")) <= _FEW_ROWS
    return operation.constant_weights and is_cheap


def reads_in_place(operation: Product, micro: MicroKernel, pack: str) -> bool:
    """Tell whether the operands that are left unpacked have a form that the micro-kernel reads."""
    operation = operation.flipped() if operation.is_transposed_vector_product else operation
    has_whole_words = operation.k % micro.depth == 0
    reads_lhs = micro.depth == 1 or (
        has_whole_words and operation.input_type == micro.lhs and not operation.lhs_transposed
    )
    reads_rhs = has_whole_words and not operation.rhs_transposed and operation.n > 1
    return (reads_lhs or pack in ("lhs", "both")) and (reads_rhs or pack in ("rhs", "both"))


class Workgroup(LoopKernel):
    """Workgroups share out slices of K, the batch, the rows and the columns."""

    def __init__(
        self,
        micro: MicroKernel,
        dispatch: Dispatch[Product],
        given: Operands,
        conv: Conv | None = None,
    ) -> None:
        """A `conv` is read in runs: stretches of K that are contiguous in the image, such as a row
        of the window. Each is padded to whole words."""
        self.micro = micro
        self.operation = operation = dispatch.operation.as_matmul()
        config = dispatch.config
        self.batch, self.m, self.n = operation.size("batch"), operation.size("m"), operation.n
        sizes = config.slices * self.batch, self.m, self.n
        sharing = _sharing(micro.target, Dispatch(operation, config), conv)
        super().__init__(micro.code, config, sharing, given, sizes, operation.result_type)
        self.run = conv.geometry.run if conv else operation.k
        self.run_words = ceil_div(self.run, micro.depth)
        self.k_words = operation.k // self.run * self.run_words
        self.lhs = self._matrix(self.inputs[0], self.m, operation.lhs_transposed)
        self.rhs = self._matrix(self.inputs[1], self.n, not operation.rhs_transposed)
        self.panels = ceil_div(self.n, config["nr"])
        # A cache block has `kc` words, `block_panels` panels and `block_tiles` tiles of rows.
        self.kc = ceil_div(config["kc"], micro.depth) or self.k_words
        if conv:  # Runs are not whole granules, so even one column is packed a word at a time.
            self.rhs = replace(self.rhs, k_is_outer=True)
        else:
            self.kc = round_up(self.kc, K_GRANULE)
        self.block_panels = ceil_div(config["nc"], config["nr"])
        self.block_tiles = ceil_div(config["mc"] or operation.m, config["mr"])
        self.keeps_panel = config.word("order") == "nm"
        start, stop = self.share(ceil_div(self.k_words, K_GRANULE), _SLICES)
        self.k_range: Range = start * K_GRANULE, self.code.minimum(stop * K_GRANULE, self.k_words)

    def _matrix(self, buffer: Buffer, extent: Size, k_is_outer: bool) -> Matrix:
        # A single line is the same in either layout.
        return Matrix(buffer, extent, self.operation.k, k_is_outer and extent != 1)

    def result_offset(self, batch: Index, row: Index, column: Index) -> Index:
        return self.at("bmn", self.place[_SLICES] * self.batch + batch, row, column)

    def product(self, function: Function, shape: Shape) -> Tensor:
        slices = self.config.slices
        result = self.call(function, (slices, *shape) if slices > 1 else shape)[0]
        return linalg.sum_slices(function, result) if slices > 1 else result


def _strips(sliding: Sliding, config: Config) -> tuple[Size, int]:
    """Count a convolution's strips, and the pixels of the largest."""
    counts = []
    for end in (lowest, highest):
        height, width = map(end, sliding.output)
        by_area = max(config["area"] // width, 1) if config["area"] else height
        strip = min(config["strip"] or by_area, height)
        counts.append(end(sliding.images) * ceil_div(height, strip))
    return ranged("%strips", min(counts), max(counts)), strip * width


def _sharing(target: Target, dispatch: Dispatch[Product], conv: Conv | None) -> Sharing:
    operation, config = dispatch.operation, dispatch.config
    batch, rows, n = operation.size("batch"), operation.size("m"), operation.n
    if conv:
        batch, rows = _strips(conv.sliding, config)
    work = operation.batch * (operation.m + _ROWS_OF_RHS) * n * operation.k
    return Sharing(
        target,
        work,
        Axis("slices", 1),
        Axis("gb", batch),
        Axis("gm", rows, config["mr"], _ROWS_OF_RHS / highest(rows)),
        Axis("gn", n, config["nr"], _COLUMNS_OF_LHS / n),
    )
