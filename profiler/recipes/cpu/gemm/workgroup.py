"""A product's operands, and the share of it that one workgroup has."""

from dataclasses import dataclass, replace

from ....core.arithmetic import ceil_div
from ....core.sizes import Shape, Size
from ....core.target import Target
from ....emitters import linalg
from ....emitters.builder import Function, Index, Tensor
from ....emitters.epilogue import Operands
from ....emitters.vectors import Buffer, Vectors
from ....emitters.words import K_GRANULE
from ....operations.matmul import Matmul
from ...config import Dispatch
from ..loop_kernel import LoopKernel


@dataclass(frozen=True)
class Matrix:
    """An input of `extent` lines (rows of lhs, columns of rhs), each `k` long."""

    buffer: Buffer
    extent: Size
    k: int
    transposed: bool
    """Whether the lines lie side by side in memory, instead of one after the other."""
    start: Index = 0

    def at(self, line: Index, k: Index) -> Index:
        if self.transposed:
            return self.start + k * self.extent + line
        return self.start + line * self.k + k

    def in_batch(self, batch: Index) -> "Matrix":
        return replace(self, start=batch * (self.extent * self.k))


class Workgroup(LoopKernel):
    """Workgroups share out slices of K, the batch, and two ranges that the recipe chooses."""

    def __init__(
        self,
        dispatch: Dispatch[Matmul],
        target: Target,
        given: Operands,
        code: Vectors | None = None,
    ) -> None:
        self.operation = operation = dispatch.operation
        self.config = config = dispatch.config
        self.batch, self.m = operation.size("batch"), operation.size("m")
        super().__init__(
            code or Vectors(operation.input_type, target.vector_bytes),
            given,
            (config.slices * self.batch, self.m, operation.n),
            operation.result_type,
            [config.slices, config["gb"], config["gm"], config["gn"]],
        )
        self.k_words = ceil_div(operation.k, self.code.word.depth)
        self.lhs = self._matrix(self.inputs[0], self.m, operation.lhs_transposed)
        self.rhs = self._matrix(self.inputs[1], operation.n, not operation.rhs_transposed)

    def _matrix(self, buffer: Buffer, extent: Size, transposed: bool) -> Matrix:
        # A single line is the same in either layout.
        return Matrix(buffer, extent, self.operation.k, transposed and extent != 1)

    def k_range(self) -> tuple[Index, Index]:
        """This workgroup's slice of K, in words."""
        start, stop = self.share(ceil_div(self.k_words, K_GRANULE), 0)
        return start * K_GRANULE, self.code.minimum(stop * K_GRANULE, self.k_words)

    def batch_range(self) -> tuple[Index, Index]:
        return self.share(self.batch, 1)

    def m_range(self, tiles: Size) -> tuple[Index, Index]:
        return self.share(tiles, 2)

    def n_range(self, tiles: int) -> tuple[Index, Index]:
        return self.share(tiles, 3)

    def result_start(self, batch: Index) -> Index:
        return self.at("bmn", self.place[0] * self.batch + batch, 0, 0)

    def product(self, function: Function, shape: Shape) -> Tensor:
        config, slices = self.config, self.config.slices
        tile = (config["mr"], config["nr"], config["kr"])
        result = self.call(function, (slices, *shape) if slices > 1 else shape, tile)
        return linalg.sum_slices(function, result) if slices > 1 else result
