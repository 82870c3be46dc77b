"""How a warp's sixteen rows of accumulators become the result.

In the accumulator fragment, each 16×8 block gives a thread four values: two adjacent columns in
rows r and r + 8.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from math import gcd

from ...backends.cuda.architectures import WARP
from ...emitters.builder import Index
from ...emitters.bulk_copies import ROW_ALIGNMENT, TensorMap
from ...emitters.loops import Values
from ...emitters.ptx import WORD, element_bytes
from .kernel import CudaKernel
from .staging import CHUNK_BYTES, PANEL_BYTES, Side
from .tile_order import Work

WARP_ROWS = 16
_STAGED_COLUMNS, _STAGED_PITCH = 32, 40
BOX_BYTES = WARP_ROWS * PANEL_BYTES


def staging_bytes(threads: int) -> int:
    """Return the shared memory that `StagedStore` needs."""
    return threads // WARP * WARP_ROWS * _STAGED_PITCH * 4


class StagedStore:
    """Accumulators go through shared memory, so that a thread stores neighbouring columns."""

    def __init__(self, kernel: CudaKernel, sides: tuple[Side, Side], staging: Index) -> None:
        self._kernel, self._sides, self._staging = kernel, sides, staging

    @contextmanager
    def opened(self) -> Iterator[None]:
        yield

    def store(self, work: Work, corner: tuple[Index, Index], accumulators: Values) -> None:
        kernel, code, width = self._kernel, self._kernel.code, self._kernel.width
        lhs, rhs = self._sides
        staging = self._staging + code.warp * staging_bytes(WARP)
        place, pair = code.digits(code.lane, (8, 4))
        columns = gcd(_STAGED_COLUMNS, 2 * len(accumulators))
        for first in range(0, 2 * len(accumulators), columns):
            for block, half in product(range(columns // 8), (0, 1)):
                start = first // 2 + 4 * block + 2 * half
                line = staging + lhs.line_of(half, place) * (4 * _STAGED_PITCH) + 64 * (block // 2)
                count = 1 if rhs.is_interleaved else 2
                for own in range(0, 2, count):
                    at = line + 4 * rhs.line_of(block % 2, 2 * pair + own)
                    words = code.joined(accumulators[start + own : start + own + count])
                    code.write(words, None, at, count, WORD)
            code.warp_barrier()
            with code.loop("pass", 0, WARP_ROWS * columns // width, WARP) as done:
                row, vector = code.digits(done + code.lane, (WARP_ROWS, columns // width))
                at = staging + 4 * (row * _STAGED_PITCH + vector * width)
                totals = code.read(None, at, width, kernel.accumulator_type)
                column = work.column + corner[1] + first + vector * width
                kernel.finish(
                    (work.slice, work.batch, work.row + corner[0] + row, column), totals, width
                )
            code.warp_barrier()


class BulkStore:
    """Finished values go into a ring of boxes, which TMA stores while the warp goes on."""

    def __init__(self, kernel: CudaKernel, columns: int, boxes: Index, map_address: str) -> None:
        self._kernel, self._boxes = kernel, boxes
        self._size = element_bytes(kernel.result)
        self._pitch = gcd(columns * self._size, PANEL_BYTES)
        shape = kernel.batch * kernel.slices, kernel.m, kernel.n
        box = WARP_ROWS, self._pitch // self._size
        self.map = TensorMap(kernel.code, map_address, kernel.result, shape, box)

    @staticmethod
    def is_possible(kernel: CudaKernel) -> bool:
        if kernel.result.element not in ("f16", "bf16", "f32", "i32"):
            return False
        return kernel.n * element_bytes(kernel.result) % ROW_ALIGNMENT == 0

    @contextmanager
    def opened(self) -> Iterator[None]:
        code = self._kernel.code
        with code.first_lane():
            self.map.acquire()
        yield
        with code.first_lane():
            self.map.wait_until_read(0)

    def store(self, work: Work, corner: tuple[Index, Index], accumulators: Values) -> None:
        kernel, code = self._kernel, self._kernel.code
        columns, first_row = self.map.box[1], work.row + corner[0]
        own_boxes = self._boxes + corner[0] * (2 * BOX_BYTES // WARP_ROWS)
        slots = 2 * BOX_BYTES // self.map.box_bytes
        count = 2 * len(accumulators) // columns
        for number in range(count):
            box = own_boxes + number % slots * self.map.box_bytes
            column = work.column + corner[1] + number * columns
            if number == 0 or number >= slots:
                with code.first_lane():
                    self.map.wait_until_read(slots - 1 if number else 0)
                code.warp_barrier()
            own = accumulators[number * columns // 2 :][: columns // 2]
            self._fill(box, (work.slice, work.batch, first_row, column), own)
            code.asm("fence.proxy.async.shared::cta;")
            code.warp_barrier()
            with code.first_lane():
                self.map.store(box, (work.slice * kernel.batch + work.batch, first_row, column))

    def _fill(self, box: Index, corner: tuple[Index, Index, Index, Index], words: Values) -> None:
        kernel, code = self._kernel, self._kernel.code
        part, batch, first_row, first_column = corner
        row, pair = code.digits(code.lane, (8, 4))
        # TMA's swizzle XORs each 16-byte chunk's index with the index of its 128-byte line.
        key = code.divide(row, PANEL_BYTES // self._pitch) * CHUNK_BYTES
        for block, half in product(range(len(words) // 4), (0, 1)):
            column = 8 * block + 2 * pair
            # The epilogue's operands are read inside the result, also for what is not stored.
            place = (
                part,
                batch,
                code.minimum(first_row + row + 8 * half, kernel.m - 1),
                code.minimum(first_column + column, kernel.n - 2),
            )
            own = code.joined(words[4 * block + 2 * half :][:2])
            if kernel.accumulator_type != WORD:
                own = code.cast("arith.bitcast", own, (2, WORD), (2, kernel.accumulator_type))
            at = box + (row + 8 * half) * self._pitch + code.xor(column * self._size, key)
            code.write(kernel.finished(place, own, 2), None, at, 2, kernel.result.element)
