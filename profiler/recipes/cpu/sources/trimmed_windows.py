"""Windows whose taps in the padding are left out, which on a 7×7 image is a sixth of them."""

from ....core.sizes import highest
from ....emitters.builder import Index
from ....emitters.loops import Range, Values
from ....operations.conv import Conv
from ...base import Knob
from ..gemm.nest import LoopState, Sweep
from ..gemm.workgroup import K_GRANULE
from ..microkernels.base import MicroKernel, Rows
from .windows import Windows

TRIM = Knob("trim", "taps in the padding are left out", highest=1)


def can_trim(operation: Conv, micro: MicroKernel) -> bool:
    """That takes zeros around a static image, and taps that unrolled loops divide."""
    window = operation.geometry
    is_plain = window.rank == 2 and max(window.groups, *window.dilation, *window.spread) == 1
    has_zeros = window.is_padded and not window.border
    is_inside = sum(_side_taps(operation)) <= window.kernel[-1]
    is_whole = window.channels % (K_GRANULE * micro.depth) == 0
    return is_plain and has_zeros and is_inside and is_whole and not operation.sliding.is_dynamic


def share_kept(operation: Conv) -> float:
    """Return the share of the taps that are still multiplied."""
    window = operation.geometry
    (height, width), (rows, columns) = window.output, window.kernel
    tops = (y * window.stride[0] - window.padding[0] for y in range(height))
    inside = sum(0 <= top + row < window.size[0] for top in tops for row in range(rows))
    return inside / (height * rows) * (1 - sum(_side_taps(operation)) / (width * columns))


def _side_taps(operation: Conv) -> tuple[int, int]:
    """Count the taps that a row's first window has in the padding, and those that its last has."""
    window = operation.geometry
    reach = (window.output[-1] - 1) * window.stride[-1] + window.kernel[-1]
    return window.padding[-1], max(0, reach - window.padding[-1] - window.size[-1])


class TrimmedWindows(Windows):
    """Each register tile lies within one row of the result."""

    def used_rows(self, tile: LoopState) -> Range:
        window = self.window
        top = self._corner(tile)[0] * window.stride[0] - window.padding[0]
        return -top, window.size[0] - top

    def over_run(
        self, tile: LoopState, sweep: Sweep, steps: Range, rows: Rows, totals: Values
    ) -> Values:
        code, width = self.code, highest(self.sliding.output[1])
        words, vectors = self.window.channels // self.micro.depth, len(totals) // tile.height
        x = self._corner(tile)[1]
        is_first, is_last = (code.divide(each, width) for each in (width - x, x + tile.height))
        if tile.height == width:
            is_first = is_last = 1
        before, after = _side_taps(self.conv)
        start, stop = steps[0] + is_first * before * words, steps[1] - is_last * after * words
        if before:
            others = sweep((steps[0], start), lambda k: rows(k)[1:], totals[vectors:])
            totals = [*totals[:vectors], *others]
        totals = sweep((start, stop), rows, totals)
        if after:
            others = sweep((stop, steps[1]), lambda k: rows(k)[:-1], totals[:-vectors])
            totals = [*others, *totals[-vectors:]]
        return totals

    def _corner(self, tile: LoopState) -> list[Index]:
        """Return the row and the column of the tile's first pixel."""
        sizes = [self.sliding.images, *self.sliding.output]
        return self.code.digits(tile.origin + tile.first_row, sizes)[1:]
