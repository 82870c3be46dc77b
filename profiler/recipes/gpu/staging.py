"""Tiles of an operand in shared memory: copying them there, and reading fragments from there.

A tile lies as the operand does, in panels of at most 128 bytes across. A row's 16-byte chunks are
permuted by an XOR with a key from the row's number, so that the rows which one `ldmatrix` reads
fall in different banks. For 128-byte panels that is also wgmma's swizzle.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from math import prod

from ...core.elements import BYTES
from ...core.sizes import Size
from ...emitters.builder import Index, variable
from ...emitters.loops import Values
from ...emitters.ptx import WORD, Ptx
from ...emitters.vectors import Buffer
from ...operations.product import Product
from ..config import Config
from .kernel import CudaKernel, aligned_count
from .tile_order import Work

CHUNK_BYTES, PANEL_BYTES = 16, 128
STEP_BYTES = 32
"""One instruction of a tensor core takes so many bytes of K."""


@dataclass(frozen=True)
class Side:
    """lhs or rhs. Its lines are the rows or the columns of the result."""

    element: str
    extent: Size
    k: int
    is_along_k: bool
    """Whether a line's elements lie side by side."""
    tile_lines: int
    tile_depth: int

    @property
    def tile_shape(self) -> tuple[int, int]:
        """A tile has so many rows, of so many bytes each."""
        rows, length = (self.tile_lines, self.tile_depth)[:: 1 if self.is_along_k else -1]
        return rows, length * BYTES[self.element]

    @property
    def tile_bytes(self) -> int:
        return prod(self.tile_shape)

    @property
    def row_length(self) -> Size:
        return self.k if self.is_along_k else self.extent

    @property
    def copy_bytes(self) -> int:
        """The widest access that every row is aligned to. `cp.async` takes 4 or more."""
        return aligned_count(self.row_length, BYTES[self.element]) * BYTES[self.element]

    @property
    def is_interleaved(self) -> bool:
        return BYTES[self.element] == 1 and not self.is_along_k

    def line_of(self, half: int, place: Index) -> Index:
        """Which of its sixteen lines a fragment has at one of a half's eight places."""
        return 2 * place + half if self.is_interleaved else 8 * half + place


def sides_of(operation: Product, config: Config) -> tuple[Side, Side]:
    element, k, depth = operation.input_type, operation.k, config["kr"]
    return (
        Side(element, operation.size("m"), k, not operation.lhs_transposed, config["wm"], depth),
        Side(element, operation.n, k, operation.rhs_transposed, config["wn"], depth),
    )


def problem_of_copies(operation: Product, config: Config, threads: int) -> str:
    """Says why `Stager` cannot copy these tiles, if it cannot."""
    for side in sides_of(operation, config):
        shortest = 128 if side.element == "tf32" and not side.is_along_k else 64
        if not shortest <= side.tile_shape[1] <= CHUNK_BYTES * threads:
            return (
                "a row of an operand's tile must have at least 64 bytes (128 across tf32), "
                "and at most 16 for each thread"
            )
    return ""


class Stager:
    def __init__(self, code: Ptx, side: Side, buffer: Buffer, threads: int) -> None:
        self._code, self.side, self._buffer, self._threads = code, side, buffer, threads
        self._rows, self._row_bytes = side.tile_shape
        self._pitch, self._size = min(self._row_bytes, PANEL_BYTES), BYTES[side.element]

    def _offset(self, row: Index, rows_on: int, chunk: Index) -> Index:
        """The key does not change over `rows_on`."""
        code, across = self._code, self._pitch // CHUNK_BYTES
        if self.side.is_along_k or self._size == 2:
            rank = code.remainder(row, 8)
        elif self._size == 1:
            rank = code.remainder(row, 2) + 2 * code.remainder(code.divide(row, 4), 4)
        else:
            rank = 2 * code.remainder(row, 4)
        panel, chunk = (
            code.digits(chunk, (0, across)) if self._row_bytes > self._pitch else (0, chunk)
        )
        within = row * self._pitch + code.xor(chunk, code.divide(rank, 8 // across)) * CHUNK_BYTES
        own = variable(code.index(panel * (self._rows * self._pitch) + within))
        return own + rows_on * self._pitch

    def copy(self, to: Index, batch: Index, line: Index, k: Index, k_stop: Index) -> None:
        """Start copying the tile with this corner. What lies outside the operand becomes zeros."""
        code, side, across = self._code, self.side, self._row_bytes // CHUNK_BYTES
        row, chunk = code.digits(code.thread, (0, across))
        step, piece = self._threads // across, side.copy_bytes // self._size
        column = chunk * (CHUNK_BYTES // self._size)
        corner = (line + row, k + column) if side.is_along_k else (k + row, line + column)
        start = batch * side.extent * side.k + corner[0] * side.row_length + corner[1]
        start = variable(code.index(start))
        is_whole = isinstance(side.extent, int) and side.extent % side.tile_lines == 0

        def exists(down: int, along: int) -> str:
            lines_on, steps_on = (down, along) if side.is_along_k else (along, down)
            own_line, own_k = corner if side.is_along_k else corner[::-1]
            limits = [(own_k + steps_on, k_stop)]
            if not is_whole:
                limits.append((own_line + lines_on, side.extent))
            return code.all_below(limits)

        with code.when(row, self._rows) if step > self._rows else nullcontext():
            for down in range(0, self._rows, step):
                place = to + self._offset(row + down % 16, down - down % 16, chunk)
                pieces = [
                    (exists(down, along), start + down * side.row_length + along)
                    for along in range(0, CHUNK_BYTES // self._size, piece)
                ]
                if side.copy_bytes >= 4:
                    for number, (holds, at) in enumerate(pieces):
                        code.copy_async(
                            place + number * side.copy_bytes,
                            self._buffer,
                            at,
                            side.copy_bytes,
                            holds,
                        )
                    continue
                element = self._buffer.element
                vectors = [code.read_if(holds, self._buffer, at, piece) for holds, at in pieces]
                scalars = [
                    code.element(v, i, piece, element) for v in vectors for i in range(piece)
                ]
                code.write(code.joined(scalars, element), None, place, len(scalars), element)

    def fragments(self, tile: Index, first_line: Index, lines_on: int, step: int) -> Values:
        """Sixteen lines at one step of K: each half of the lines for the step's first half, and
        then for its second. `first_line` is a multiple of 16."""
        code, lane, line = self._code, self._code.lane, first_line + lines_on
        if self.side.is_along_k:
            half, row = code.digits(lane, (2, 16))
            at = self._offset(first_line + row, lines_on, half + 2 * step)
            words = code.load_matrices(tile + at, transposes=False)
        elif self._size == 2:
            later, half, row = code.digits(lane, (2, 2, 8))
            at = self._offset(8 * later + row, 16 * step, code.divide(line, 8) + half)
            words = code.load_matrices(tile + at, transposes=True)
        elif self._size == 1:
            # Pairs of bytes are transposed, and then taken apart. See `line_of`.
            later, pair, quad, row = code.digits(lane, (2, 2, 4, 2))
            at = self._offset(
                16 * later + 4 * quad + 2 * pair + row, 32 * step, code.divide(line, 16)
            )
            pairs = code.load_matrices(tile + at, transposes=True)
            words = [
                code.asm(f"prmt.b32 $0, $1, $2, {picks};", 1, pairs[first : first + 2])[0]
                for first in (0, 2)
                for picks in (0x6420, 0x7531)
            ]
        else:
            chunk, word, row = code.digits(lane, (2, 4, 4))
            places = (
                self._offset(row, 8 * step + later, code.divide(line, 4) + chunk + half) + 4 * word
                for later in (0, 4)
                for half in (0, 2)
            )
            words = [code.element(code.read(None, tile + at, 1, WORD), 0, 1) for at in places]
        if self.side.element == "tf32":  # The instruction would cut the rest off.
            return [code.asm("cvt.rna.tf32.f32 $0, $1;", 1, [word])[0] for word in words]
        return words


class TileStager:
    """Copies both operands' tiles into one stage."""

    def __init__(self, kernel: CudaKernel, config: Config, threads: int) -> None:
        self.sides = sides_of(kernel.operation, config)
        self.lhs = Stager(kernel.code, self.sides[0], kernel.inputs[0], threads)
        self.rhs = Stager(kernel.code, self.sides[1], kernel.inputs[1], threads)
        self.stage_bytes = sum(side.tile_bytes for side in self.sides)

    def copy(self, work: Work, step: Index, stage: Index, sides: Sequence[int] = (0, 1)) -> None:
        """Past the slice's end, nothing is read."""
        k = work.k_start + step * self.lhs.side.tile_depth
        if 0 in sides:
            self.lhs.copy(stage, work.batch, work.row, k, work.k_stop)
        if 1 in sides:
            self.rhs.copy(stage + self.lhs.side.tile_bytes, work.batch, work.column, k, work.k_stop)
