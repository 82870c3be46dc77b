"""What the loop recipes share: their operands, their workgroups and their epilogue."""

from dataclasses import dataclass, replace
from functools import partial
from math import prod

from ....core.arithmetic import ceil_div, round_up
from ....core.target import Target
from ....emitters import linalg
from ....emitters.activations import erf
from ....emitters.builder import Function, Tensor
from ....emitters.epilogue import Operands, evaluate, with_reciprocals
from ....emitters.executable import buffer_of, dispatch_loops
from ....emitters.loops import Index
from ....emitters.vectors import Buffer, Vectors
from ....emitters.words import K_GRANULE
from ....operations.matmul import Matmul
from ...config import Dispatch


@dataclass(frozen=True)
class Matrix:
    """An input of `extent` lines (rows of lhs, columns of rhs), each `k` long."""

    buffer: Buffer
    extent: int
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


class Workgroup:
    """Workgroups share out slices of K, the batch, and two ranges that the recipe chooses."""

    def __init__(self, dispatch: Dispatch[Matmul], target: Target, given: Operands) -> None:
        self.epilogue, self._inputs = (
            with_reciprocals(given.epilogue),
            [given.lhs, given.rhs, *given.fused],
        )
        self.operation = operation = dispatch.operation
        self.config = config = dispatch.config
        self.code = Vectors(operation.input_type, target.vector_bytes)
        self.k_words = ceil_div(operation.k, self.code.word.depth)
        self.result = Buffer(
            "%result", config.slices * prod(operation.result_shape), operation.result_type
        )
        self.lhs = self._matrix(buffer_of("%lhs", given.lhs), operation.m, operation.lhs_transposed)
        self.rhs = self._matrix(
            buffer_of("%rhs", given.rhs), operation.n, not operation.rhs_transposed
        )
        self.fused = [buffer_of(f"%fused{i}", tensor) for i, tensor in enumerate(given.fused)]
        self._grid = [config.slices, *(config[knob] or 1 for knob in ("gb", "gm", "gn"))]
        self._place = self.code.workgroup_coordinates(self._grid)
        self._scratch: Buffer | None = None

    def _matrix(self, buffer: Buffer, extent: int, transposed: bool) -> Matrix:
        # A single line is the same in either layout.
        return Matrix(buffer, extent, self.operation.k, transposed and extent > 1)

    def k_range(self) -> tuple[Index, Index]:
        """This workgroup's slice of K, in words."""
        granules = ceil_div(self.k_words, K_GRANULE)
        start, stop = self.code.share(granules, self._grid[0], self._place[0])
        return start * K_GRANULE, self.code.minimum(stop * K_GRANULE, self.k_words)

    def batch_range(self) -> tuple[Index, Index]:
        return self.code.share(self.operation.batch, self._grid[1], self._place[1])

    def m_range(self, tiles: int) -> tuple[Index, Index]:
        return self.code.share(tiles, self._grid[2], self._place[2])

    def n_range(self, tiles: int) -> tuple[Index, Index]:
        return self.code.share(tiles, self._grid[3], self._place[3])

    def result_start(self, batch: Index) -> Index:
        operation = self.operation
        return (self._place[0] * operation.batch + batch) * (operation.m * operation.n)

    def finish(self, batch: Index, row: Index, column: Index, valid: int, sums: str = "") -> None:
        """Store one vector with the epilogue applied: to `sums`, or to what is there."""
        code, result, operation = self.code, self.result, self.operation
        sizes = {"b": (batch, operation.batch), "m": (row, operation.m), "n": (column, operation.n)}

        def place(dims: str) -> Index:
            at: Index = 0
            for dim in dims:
                at = at * sizes[dim][1] + sizes[dim][0]
            return at

        values = [sums or code.load(result, place("bmn"), valid, code.lanes)]
        values += [
            code.load(buffer, place(dims), valid, code.lanes)
            if "n" in dims
            else code.broadcast(buffer, place(dims))
            for buffer, dims in zip(self.fused, self.epilogue.operands, strict=True)
        ]
        faster = {("math.erf", "f32"): partial(erf, code)} if code.word.element == "f32" else {}
        finished = evaluate(code, self.epilogue, values, result.element, code.lanes, faster)
        code.store(finished, result, place("bmn"), valid, code.lanes)

    def scratch(self, words: int) -> tuple[Buffer, Index]:
        """Memory of this workgroup's own, and where it starts. Stacks are too small for it."""
        words = round_up(words, 64)
        self._scratch = Buffer("%scratch", words * prod(self._grid), self.code.word.element)
        workgroup: Index = 0
        for count, place in zip(self._grid, self._place, strict=True):
            workgroup = workgroup * count + place
        return self._scratch, workgroup * words

    def call(self, function: Function, result_shape: tuple[int, ...]) -> Tensor:
        """Add the executable to the module and dispatch it."""
        config, slices = self.config, self.config.slices
        inputs = dict(
            zip([self.lhs.buffer, self.rhs.buffer, *self.fused], self._inputs, strict=True)
        )
        outputs = {self.result: (slices, *result_shape) if slices > 1 else result_shape}
        outputs |= {self._scratch: (self._scratch.size,)} if self._scratch else {}
        tile = (config["mr"], config["nr"], config["kr"])
        result = dispatch_loops(function, self.code, inputs, outputs, prod(self._grid), tile)
        return linalg.sum_slices(function, result) if slices > 1 else result
