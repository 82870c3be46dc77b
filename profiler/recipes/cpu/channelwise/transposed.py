"""Transposed depthwise convolutions."""

from collections.abc import Sequence

from ....emitters.builder import Index
from ....emitters.vectors import Buffer
from .kernel import SlidingKernel


class SpreadKernel(SlidingKernel):
    """A transposed convolution takes only the taps that fall on the image's own pixels. A tile
    starts at a multiple of the stride, so which taps those are is known beforehand."""

    def line_of(self, image: Index, place: Sequence[Index]) -> Index:
        return super().line_of(image, list(map(self.code.divide, place, self.window.spread)))

    def slide_along(self, row: Index) -> None:
        code, stride = self.code, self.window.spread[-1]
        (cells, rest), tiles = self._cells(), self._tiles_of(row)
        wide = max(1, self.config["mr"] // stride)
        whole = code.divide(cells, wide) * wide
        for start, stop, count in ((0, whole, wide), (whole, cells, 1)):
            with code.loop("cell", start, stop, count) as cell:
                tiles(cell * stride, count * stride)
        if rest:
            tiles(cells * stride, rest)

    def _cells(self) -> tuple[Index, int]:
        """Count the whole strides in a row of the result, and the pixels after them."""
        more, rest = divmod(self.window.output[-1], self.window.spread[-1])
        return self.sliding.size[-1] + more - self.window.size[-1], rest

    def _taps_inside(self, axis: int, top: Index) -> tuple[Index, Index, int]:
        code, stride = self.code, self.window.spread[axis]
        first = code.ceil_divide(code.maximum(top, 0), stride) * stride - top
        stop = (self.sliding.size[axis] - 1) * stride + 1 - top
        return first, code.minimum(stop, self.window.kernel[axis]), stride

    def _pixel(self, line: Buffer, valid: int, left: Index, count: int, at: Index) -> str:
        assert isinstance(at, int)
        code, stride, before = self.code, self.window.spread[-1], self.window.padding[-1]
        if (at - before) % stride:
            return ""
        x = code.divide(left + before, stride) + (at - before) // stride
        nearest = code.minimum(code.maximum(x, 0), self.sliding.size[-1] - 1)
        return self._unless_moved(line, valid, x, nearest)
