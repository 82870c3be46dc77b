"""Rows of an image with their padding, copied to scratch memory just before they are used."""

from collections.abc import Callable
from functools import partial

from ....core.arithmetic import ceil_div
from ....core.sizes import Size
from ....emitters.builder import Index
from ....emitters.layouts import Layout
from ....emitters.vectors import Buffer
from ....operations.window import Window
from ..loop_kernel import LoopKernel
from .conversions import Conversion


class Strip:
    """A strip holds `rows` rows of a padded NHWC image that is `width` pixels wide."""

    def __init__(
        self, kernel: LoopKernel, window: Window, conversion: Conversion, rows: int, width: int
    ) -> None:
        self._kernel, self._code, self._window = kernel, kernel.code, window
        self._conversion, self._width = conversion, width
        self.row_length = width * window.channels
        size = rows * self.row_length + 2 * kernel.code.lanes
        self.buffer = kernel.scratch(size, conversion.element)

    def fill(self, image: Index, top: Index, rows: int) -> None:
        """Copy the padded image from its row `top` on."""
        code, window, channels = self._code, self._window, self._window.channels
        (above, left), (height, width) = window.padding, window.size
        width = max(0, min(width, self._width - left))
        first = code.minimum(code.maximum(above - top, 0), rows)
        last = code.maximum(code.minimum(height + above - top, rows), first)
        for start, stop in ((0, first), (last, rows)):
            self._pad(self.buffer + start * self.row_length, (stop - start) * self.row_length)
        with code.loop("row", first, last) as row:
            line = self.buffer + row * self.row_length
            self._pad(line, min(left, self._width) * channels)
            self._copy(image, top + row - above, line + left * channels, width)
            self._pad(line + (left + width) * channels, (self._width - left - width) * channels)

    def _pad(self, to: Buffer, count: Index) -> None:
        code = self._code

        def pad(to: Buffer, at: Index, valid: int) -> None:
            code.store(self._conversion.padding(code.lanes), to + at, valid)

        if isinstance(count, int):
            code.each_vector(max(count, 0), partial(pad, to))
            return
        with code.loop("row", 0, count, self.row_length) as row:
            code.each_vector(self.row_length, partial(pad, to + row))

    def _copy(self, image: Index, row: Index, to: Buffer, width: int) -> None:
        code, window, load = self._code, self._window, self._conversion.load
        layout = self._kernel.given.layout(0, (window.images, *window.size, window.channels))
        images, rows, pixels, channels = layout.axes
        source = self._kernel.inputs[0] + layout.offset
        source += code.offset(images, image) + code.offset(rows, row)

        def copy(at: Index, valid: int) -> None:
            code.store(load(source + at, valid, code.lanes), to + at, valid)

        if Layout.of([pixels, channels]).is_dense:
            code.each_vector(width * window.channels, copy)
            return
        with code.loop("pixel", 0, width) as x, code.loop("channel", 0, window.channels) as channel:
            element = load(source + code.offset(pixels, x) + code.offset(channels, channel), 1, 1)
            code.store(element, to + x * window.channels + channel, lanes=1)


def each_strip(
    kernel: LoopKernel,
    axis: int,
    sizes: tuple[Size, int, int],
    emit: Callable[[Index, Index, int], None],
) -> None:
    """Share strips along an axis of the grid. `sizes` are the images, their rows and a strip's
    rows. `emit` gets an image, a first row and a count of rows."""
    images, rows, strip = sizes
    code, strips = kernel.code, ceil_div(rows, strip)
    with code.loop("strip", *kernel.share(images * strips, axis)) as unit:
        image, number = code.digits(unit, [images, strips]) if images != 1 else (0, unit)
        code.by_size(number, rows, strip, partial(emit, image, number * strip))
