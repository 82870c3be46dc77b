"""Windows whose taps in the padding are left out, which on a 7×7 image is a sixth of them."""

import numpy as np

from ....core.arrays import Array
from ....core.sizes import highest
from ....emitters.builder import Index
from ....emitters.loops import Range, Values
from ....operations.conv import Conv
from ....operations.window import Window
from ...base import Knob
from ..gemm.nest import LoopState, Sweep
from ..gemm.workgroup import K_GRANULE
from ..microkernels.base import MicroKernel, Rows
from .windows import Windows

TRIM = Knob("trim", "taps in the padding are left out", highest=1)


def can_trim(operation: Conv, micro: MicroKernel) -> bool:
    """That takes zeros around a static image, and taps that unrolled loops divide."""
    window = operation.geometry
    is_plain = window.rank == 2 and max(window.groups, *window.spread) == 1
    has_zeros = window.is_padded and not window.border
    is_whole = window.channels % (K_GRANULE * micro.depth) == 0
    return is_plain and has_zeros and is_whole and not operation.sliding.is_dynamic


def share_kept(window: Window, mr: int) -> float:
    """Estimate the share of the taps that tiles of `mr` pixels still multiply."""
    height, width = window.output
    firsts = np.arange(0, height * width, mr)
    top, left = np.divmod(firsts, width)
    bottom, right = np.divmod(np.minimum(firsts + mr, height * width) - 1, width)
    left, right = np.where(top == bottom, left, 0), np.where(top == bottom, right, width - 1)

    def along(axis: int, first: Array, last: Array) -> Array:
        taps = np.arange(window.kernel[axis])[:, None] * window.dilation[axis]
        low, high = (at * window.stride[axis] + taps - window.padding[axis] for at in (first, last))
        return np.asarray(((high >= 0) & (low < window.size[axis])).mean(0))

    at_ends = sum(_taps_at_ends(window, mr)) / (width * window.kernel[1])
    return float((along(0, top, bottom) * (along(1, left, right) - at_ends)).mean())


def _taps_at_ends(window: Window, height: int) -> tuple[int, int]:
    """Count the taps that a row's first window leaves out by itself, and those that its last does.

    That takes tiles that divide the row, and whose other windows need those taps.
    """
    width, stride, columns = window.output[1], window.stride[1], window.kernel[1]
    before = window.padding[1]
    after = max(0, (width - 1) * stride + columns - before - window.size[1])
    is_aligned = height > 1 and width % height == 0 and window.dilation[1] == 1
    fits = before + after <= columns and max(before, after) <= (height - 1) * stride
    return (before, after) if is_aligned and fits else (0, 0)


class TrimmedWindows(Windows):
    """A tile leaves out the taps that are padding for all of its pixels."""

    def used_rows(self, tile: LoopState) -> Range:
        (top, _), (bottom, _) = self._ends(tile)
        return self._used(0, top, bottom)

    def over_run(
        self, tile: LoopState, column: Index, sweep: Sweep, steps: Range, rows: Rows, totals: Values
    ) -> Values:
        code, window, width = self.code, self.window, highest(self.sliding.output[1])
        words, ((top, left), (bottom, right)) = (
            window.channels // self.micro.depth,
            self._ends(tile),
        )
        is_even = tile.row_tiling.tallest == self.mr and width % self.mr == 0
        if is_even and any(ends := _taps_at_ends(window, self.mr)):
            is_first, is_last = (code.divide(each, width) for each in (width - left, right + 1))
            if self.mr == width:
                is_first = is_last = 1
            start, stop = (
                steps[0] + is_first * ends[0] * words,
                steps[1] - is_last * ends[1] * words,
            )
            vectors = len(totals) // tile.height
            others = sweep((steps[0], start), lambda k: rows(k)[1:], totals[vectors:])
            totals = sweep((start, stop), rows, [*totals[:vectors], *others])
            others = sweep((stop, steps[1]), lambda k: rows(k)[:-1], totals[:-vectors])
            return [*others, *totals[-vectors:]]
        wrapped = (bottom - top) * width
        used = self._used(
            1, code.maximum(left - wrapped, 0), code.minimum(right + wrapped, width - 1)
        )
        start, stop = (steps[0] + (each - column) * words for each in used)
        start = code.maximum(start, steps[0])
        return sweep((start, code.maximum(code.minimum(stop, steps[1]), start)), rows, totals)

    def _ends(self, tile: LoopState) -> list[list[Index]]:
        """Return the row and the column of the tile's first pixel, and of its last."""
        sizes, first = [self.sliding.images, *self.sliding.output], tile.origin + tile.first_row
        return [self.code.digits(at, sizes)[1:] for at in (first, first + tile.height - 1)]

    def _used(self, axis: int, first: Index, last: Index) -> Range:
        """Bound the taps along an axis that are inside the image for any of these pixels."""
        code, window = self.code, self.window
        before, stride = window.padding[axis], window.stride[axis]
        ends = before - last * stride, before + window.size[axis] - first * stride
        start, stop = (code.ceil_divide(code.maximum(at, 0), window.dilation[axis]) for at in ends)
        return start, stop
