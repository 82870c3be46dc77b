"""Copying blocks of an input into scratch memory, as words in the order they will be read."""

from ....core.elements import BYTES
from ....core.sizes import lowest
from ....emitters.builder import Index
from ....emitters.vectors import Buffer, Vectors
from ....emitters.words import K_GRANULE, Word
from ....operations.product import Product
from .workgroup import Matrix

Range = tuple[Index, Index]
_FEW_ROWS = 32


def words_across(
    code: Vectors, matrix: Matrix, line: Index, k: Index, valid: int, lanes: int, depth: int
) -> str:
    """Word `k` of `valid` lines that lie side by side; the word has `depth` real elements."""
    starts = [matrix.at(line, k * code.word.depth + step) for step in range(depth)]
    return code.words_across(matrix.buffer, starts, valid, lanes)


class Packer:
    """Packs words `k_range` of `matrix`."""

    def __init__(self, code: Vectors, matrix: Matrix, scratch: Buffer, k_range: Range) -> None:
        self.code, self.matrix, self.scratch, self.k_range = code, matrix, scratch, k_range

    def lines(self, first: Index, count: int, to: Index, stride: int) -> None:
        """Copy lines that run along K, `stride` words apart. Each has a vector of slack."""
        code, matrix = self.code, self.matrix
        start, stop = self.k_range
        depth = code.word.depth
        for line in range(count):

            def copy(k: Index, valid: int, lanes: int, line: int = line) -> None:
                at = matrix.at(first + line, k * depth)
                words = code.words_along_k(matrix.buffer, at, valid, lanes)
                code.store(words, self.scratch, to + line * stride + k - start, lanes, lanes)

            whole = (
                start
                + code.divide(code.minimum(stop, matrix.k // depth) - start, code.lanes)
                * code.lanes
            )
            with code.loop("k", start, whole, code.lanes) as k:
                copy(k, code.lanes * depth, code.lanes)
            with code.loop("k", whole, stop) as k:
                code.by_size(k, matrix.k, depth, lambda valid, k=k: copy(k, valid, 1))  # type: ignore[misc]

    def step_across(self, k: Index, first: Index, count: int, width: int, to: Index) -> None:
        """Copy word `k` of `count` lines that lie side by side, padded to `width`."""
        code = self.code

        def copy(depth: int) -> None:
            for lane in range(0, count, code.lanes):
                lanes = min(code.lanes, width - lane)
                valid = min(lanes, count - lane)
                words = words_across(code, self.matrix, first + lane, k, valid, lanes, depth)
                code.store(words, self.scratch, to + lane, lanes, lanes)

        code.by_size(k, self.matrix.k, code.word.depth, copy)

    def panel_by_transposing(self, first: Index, count: int, width: int, to: Index) -> None:
        """Turn `count` lines that run along K into a panel of `width` words for each k."""
        code, matrix = self.code, self.matrix
        side = min(K_GRANULE, 16 // code.word.bytes)
        elements = side * code.word.depth

        def load(line: int, k: Index, valid: int) -> str:
            if line >= count:
                return code.zeros(side, code.word.element)
            at = matrix.at(first + line, k * code.word.depth)
            return code.words_along_k(matrix.buffer, at, valid, side)

        start, stop = self.k_range
        for lane in range(0, count, code.lanes):
            with code.loop("k", start, stop, side) as k:

                def copy(valid: int, lane: int = lane, k: Index = k) -> None:
                    squares = range(lane, lane + code.lanes, side)
                    rows = [
                        code.concatenate([load(square + row, k, valid) for square in squares], side)
                        for row in range(side)
                    ]
                    for step, words in enumerate(code.transpose_groups(rows)):
                        at = to + (k - start + step) * width + lane
                        code.store(words, self.scratch, at, code.lanes, code.lanes)

                code.by_size(code.divide(k, side), matrix.k, elements, copy)


def packs_ahead(operation: Product) -> bool:
    """Whether rhs is read from panels that were made ahead of time.

    Those keep their type, so narrow ones are widened at each use: good only for a few rows.
    """
    is_narrow = BYTES[operation.input_type] < Word.of(operation.input_type).bytes
    return operation.constant_weights and (
        not is_narrow or lowest(operation.size("m")) <= _FEW_ROWS
    )


def reads_in_place(operation: Product, pack: str) -> bool:
    """Whether the operands that are left unpacked have the form that the register tile reads."""
    operation = operation.flipped() if operation.is_transposed_vector_product else operation
    depth = Word.of(operation.input_type).depth
    rhs_is_across = not operation.rhs_transposed and operation.n > 1 and operation.k % depth == 0
    return (pack in ("lhs", "both") or depth == 1) and (pack in ("rhs", "both") or rhs_is_across)
