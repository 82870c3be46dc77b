"""A product's operands, its cache blocks, and the share of it that one workgroup has."""

from dataclasses import dataclass, replace

from ....core.arithmetic import ceil_div, round_up
from ....core.sizes import Shape, Size, highest
from ....core.target import Target
from ....emitters import linalg
from ....emitters.builder import Function, Index, Tensor
from ....emitters.epilogue import Operands
from ....emitters.loops import Range
from ....emitters.vectors import Buffer
from ....operations.conv import Conv
from ....operations.product import Product
from ...config import Dispatch
from ..loop_kernel import LoopKernel
from ..microkernels.base import MicroKernel
from ..sharing import Axis, Sharing

# Blocks and slices of K are multiples of this many words, so that packing, which moves several
# words at a time, meets a ragged end only where K itself ends.
K_GRANULE = 4
_SLICES, BATCH, ROWS, COLUMNS = range(4)
# Fetching or packing rhs takes about as long as this many rows do, and lhs as this many columns.
_ROWS_OF_RHS, _COLUMNS_OF_LHS = 12, 24


@dataclass(frozen=True)
class Matrix:
    """An input has `extent` lines (rows of lhs, columns of rhs), each `k` elements long."""

    buffer: Buffer
    extent: Size
    k: int
    transposed: bool
    """If so, the lines lie side by side in memory, instead of one after the other."""

    def at(self, line: Index, k: Index) -> Buffer:
        return self.buffer + (k * self.extent + line if self.transposed else line * self.k + k)

    def in_batch(self, batch: Index) -> "Matrix":
        return replace(self, buffer=self.buffer + batch * (self.extent * self.k))


class Workgroup(LoopKernel):
    """Workgroups share out slices of K, the batch, the rows and the columns."""

    def __init__(
        self,
        micro: MicroKernel,
        dispatch: Dispatch[Product],
        given: Operands,
        conv: Conv | None = None,
    ) -> None:
        """A `conv` is read window by window. Its K is padded to whole words after each run."""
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
            self.rhs = replace(self.rhs, transposed=True)
        else:
            self.kc = round_up(self.kc, K_GRANULE)
        self.block_panels = ceil_div(config["nc"], config["nr"])
        self.block_tiles = ceil_div(config["mc"] or operation.m, config["mr"])
        self.keeps_panel = config.word("order") == "nm"
        start, stop = self.share(ceil_div(self.k_words, K_GRANULE), _SLICES)
        self.k_range: Range = start * K_GRANULE, self.code.minimum(stop * K_GRANULE, self.k_words)

    def _matrix(self, buffer: Buffer, extent: Size, transposed: bool) -> Matrix:
        # A single line is the same in either layout.
        return Matrix(buffer, extent, self.operation.k, transposed and extent != 1)

    def result_offset(self, batch: Index, row: Index, column: Index) -> Index:
        return self.at("bmn", self.place[_SLICES] * self.batch + batch, row, column)

    def product(self, function: Function, shape: Shape) -> Tensor:
        slices = self.config.slices
        result = self.call(function, (slices, *shape) if slices > 1 else shape)[0]
        return linalg.sum_slices(function, result) if slices > 1 else result


def _sharing(target: Target, dispatch: Dispatch[Product], conv: Conv | None) -> Sharing:
    operation, config = dispatch.operation, dispatch.config
    batch, rows, n = operation.size("batch"), operation.size("m"), operation.n
    if conv:
        height, width = conv.geometry.output
        strip = min(config["strip"] or height, height)
        batch, rows = conv.size("images") * ceil_div(height, strip), strip * width
    work = operation.batch * (operation.m + _ROWS_OF_RHS) * n * operation.k
    return Sharing(
        target,
        work,
        Axis("slices", 1),
        Axis("gb", batch),
        Axis("gm", rows, config["mr"], _ROWS_OF_RHS / highest(rows)),
        Axis("gn", n, config["nr"], _COLUMNS_OF_LHS / n),
    )
