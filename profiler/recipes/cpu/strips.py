"""Rows of an image with their padding, copied to scratch memory just before they are used."""

from collections.abc import Callable
from functools import partial

from ...core.arithmetic import ceil_div, even_block
from ...core.sizes import Size
from ...emitters.builder import Index
from ...emitters.layouts import Layout
from ...operations.window import Window
from ..base import Knob
from .loop_kernel import LoopKernel

STRIP = Knob("strip", "the image is taken in strips of {} rows of the result")


class Strip:
    """`rows` rows of a padded NHWC image that is `width` pixels wide."""

    def __init__(
        self, kernel: LoopKernel, window: Window, rows: int, width: int, element: str = ""
    ) -> None:
        self._kernel, self._window, self._width = kernel, window, width
        self.row_length = width * window.channels
        self.buffer, self.start = kernel.scratch(
            rows * self.row_length + 2 * kernel.code.lanes, element
        )

    def fill(self, image: Index, top: Index, rows: int) -> None:
        """From the padded image's row `top` on."""
        code, window = self._kernel.code, self._window
        (above, left), (height, width) = window.padding, window.size
        width = max(0, min(width, self._width - left))
        first = code.minimum(code.maximum(above - top, 0), rows)
        last = code.maximum(code.minimum(height + above - top, rows), first)
        for start, stop in ((0, first), (last, rows)):
            self._clear(self.start + start * self.row_length, (stop - start) * self.row_length)
        with code.loop("row", first, last) as row:
            line, channels = self.start + row * self.row_length, window.channels
            self._clear(line, min(left, self._width) * channels)
            self._copy(image, top + row - above, line + left * channels, width)
            self._clear(line + (left + width) * channels, (self._width - left - width) * channels)

    def padding(self, lanes: int) -> str:
        return self._kernel.code.zeros(lanes, self.buffer.element)

    def converted(self, vector: str, lanes: int) -> str:
        source = self._kernel.inputs[0].element
        return self._kernel.code.convert(vector, lanes, source, self.buffer.element)

    def _clear(self, start: Index, count: Index) -> None:
        code, lanes = self._kernel.code, self._kernel.code.lanes

        def clear(at: Index, valid: int) -> None:
            code.store(self.padding(lanes), self.buffer, start + at, valid, lanes)

        if isinstance(count, int):
            self._kernel.each_vector(max(count, 0), clear)
            return
        with code.loop("row", 0, count, self.row_length) as row:
            self._kernel.each_vector(self.row_length, lambda at, valid: clear(row + at, valid))

    def _copy(self, image: Index, row: Index, to: Index, width: int) -> None:
        kernel, code, window = self._kernel, self._kernel.code, self._window
        source, shape = kernel.inputs[0], (window.images, *window.size, window.channels)
        layout = kernel.given.layout(0, shape)
        images, rows, pixels, channels = layout.axes
        start = layout.offset + code.offset(images, image) + code.offset(rows, row)
        if Layout.of([pixels, channels]).is_dense:

            def copy(at: Index, valid: int) -> None:
                vector = self.converted(
                    code.load(source, start + at, valid, code.lanes), code.lanes
                )
                code.store(vector, self.buffer, to + at, valid, code.lanes)

            kernel.each_vector(width * window.channels, copy)
            return
        with (
            code.loop("pixel", 0, width) as pixel,
            code.loop("channel", 0, window.channels) as channel,
        ):
            at = start + code.offset(pixels, pixel) + code.offset(channels, channel)
            element = self.converted(code.load(source, at, 1, 1), 1)
            code.store(element, self.buffer, to + pixel * window.channels + channel, 1, 1)


def each_strip(
    kernel: LoopKernel,
    share: Callable[[Size], tuple[Index, Index]],
    sizes: tuple[Size, int, int],
    emit: Callable[[Index, Index, int], None],
) -> None:
    """`sizes` are the images, their rows and a strip's. `emit` gets an image, a row and a count."""
    images, rows, strip = sizes
    code, strips = kernel.code, ceil_div(rows, strip)
    with code.loop("strip", *share(images * strips)) as unit:
        image, number = code.digits(unit, [images, strips]) if images != 1 else (0, unit)
        code.by_size(number, rows, strip, partial(emit, image, number * strip))


def strip_height(rows: int, limit: int) -> int:
    """Up to `limit`. One that divides the rows needs the least code."""
    limit = max(1, min(limit, rows))
    return next((h for h in range(limit, limit // 2, -1) if rows % h == 0), even_block(rows, limit))
