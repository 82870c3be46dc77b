"""Rows of an image with their padding, copied to scratch memory just before they are used."""

from collections.abc import Callable
from functools import partial

from ....core.arithmetic import ceil_div
from ....core.sizes import Size, quotient
from ....emitters.builder import Index
from ....emitters.layouts import Layout
from ....emitters.vectors import Buffer
from ....operations.window import Sliding
from ..loop_kernel import LoopKernel
from .conversions import Conversion

_Line = tuple[Index, ...]
"""An image's number, a plane if it has those, and a row."""


class Strip:
    """A strip has room for so many `pixels` of a padded NHWC image, in rows of `width`. Those of a
    volume are as `Sliding.planar` sees them."""

    def __init__(
        self,
        kernel: LoopKernel,
        sliding: Sliding,
        conversion: Conversion,
        pixels: Size,
        width: Size,
    ) -> None:
        self._code, self._sliding, self._window = kernel.code, sliding, sliding.window
        self._conversion, self._width = conversion, width
        self._channels = sliding.planar.window.channels
        shape = (sliding.images, *sliding.size, self._window.channels)
        self._sources = kernel.parts_of_lhs(shape)
        self.row_length = width * self._channels
        size = pixels * self._channels + 2 * kernel.code.lanes
        self.buffer = kernel.scratch(size, conversion.element)

    def fill(
        self, image: Index, top: Index, rows: Index, left: Index = 0, columns: Index | None = None
    ) -> None:
        """Copy the padded image from its row `top` on: whole rows, or `columns` from `left`."""
        code, window, channels = self._code, self._window, self._channels
        (above, before), (height, width) = window.padding[-2:], self._sliding.size[-2:]
        columns = self._width if columns is None else columns
        start, stop = self._inside(before - left, width, columns)

        def copy_row(source_row: Index, line: Buffer) -> None:
            def margin(first: Index, last: Index) -> None:
                if not window.border:
                    self._pad(line + first * channels, (last - first) * channels)
                    return
                with code.loop("margin", first, last) as x:
                    at = self._repeated(left + x - before, width)
                    self._copy(image, source_row, at, 1, line + x * channels)

            margin(0, start)
            inside = line + start * channels
            self._copy(image, source_row, left + start - before, stop - start, inside)
            margin(stop, columns)

        if window.border:
            with code.loop("row", 0, rows) as row:
                line = self.buffer + row * self.row_length
                copy_row(self._repeated(top + row - above, height), line)
            return
        first = code.minimum(code.maximum(above - top, 0), rows)
        last = code.maximum(code.minimum(height + above - top, rows), first)
        for begin, end in ((0, first), (last, rows)):
            self._pad_rows(self.buffer + begin * self.row_length, end - begin, columns)
        with code.loop("row", first, last) as row:
            copy_row(top + row - above, self.buffer + row * self.row_length)

    def _inside(self, before: Index, width: Size, columns: Index) -> tuple[Index, Index]:
        """Return the columns of the strip that are the image's."""
        code, after = self._code, columns - before - width
        if isinstance(before, int) and isinstance(after, int) and min(before, after) >= 0:
            return before, before + width
        start = code.minimum(code.maximum(before, 0), columns)
        return start, code.maximum(code.minimum(before + width, columns), start)

    def _repeated(self, at: Index, size: Size) -> Index:
        """Return the pixel that stands at a place in the padding, or any pixel past the padding."""
        code, border = self._code, self._window.border
        if border == "reflect":
            at = code.minimum(code.maximum(at, -at), 2 * size - 2 - at)
        elif border == "wrap":
            at = code.digits(at + size, [3, size])[1]
        return code.minimum(code.maximum(at, 0), size - 1)

    def _each_vector(self, count: Index, emit: Callable[[Index, int], None]) -> None:
        code = self._code
        if isinstance(count, int):
            code.each_vector(max(count, 0), emit)
            return
        is_whole = quotient(count, code.lanes) is not None
        whole = count if is_whole else code.divide(count, code.lanes) * code.lanes
        with code.loop("lane", 0, whole, code.lanes) as at:
            emit(at, code.lanes)
        if not is_whole:
            with code.loop("lane", whole, count) as at:
                emit(at, 1)

    def _pad(self, to: Buffer, count: Index) -> None:
        def pad(at: Index, valid: int) -> None:
            self._code.store(self._conversion.padding(self._code.lanes), to + at, valid)

        self._each_vector(count, pad)

    def _pad_rows(self, to: Buffer, rows: Index, columns: Index) -> None:
        code, length = self._code, self.row_length
        if isinstance(rows, int) and columns == self._width:
            self._pad(to, rows * length)
        elif isinstance(length, int):
            with code.loop("row", 0, rows * length, length) as start:
                self._pad(to + start, columns * self._channels)
        else:
            with code.loop("row", 0, rows) as row:
                self._pad(to + row * length, columns * self._channels)

    def _copy(self, image: Index, row: Index, first: Index, count: Index, to: Buffer) -> None:
        """Copy `count` pixels of a row, from each plane that the window covers."""
        code, window, sliding = self._code, self._window, self._sliding
        if window.rank == 2:
            self._copy_line((image, row), first, count, to)
            return
        image, plane = code.digits(image, [sliding.images, sliding.output[0]])
        with code.loop("plane", 0, window.kernel[0]) as tap:
            at = plane * window.stride[0] + tap * window.dilation[0] - window.padding[0]
            own = to + tap * (window.channels // window.groups)
            if window.border or not (window.padding[0] or window.after[0]):
                at = self._repeated(at, sliding.size[0]) if window.border else at
                self._copy_line((image, at, row), first, count, own)
            else:
                copy = partial(self._copy_line, (image, at, row), first, count, own)
                nearer_end = code.minimum(at, sliding.size[0] - 1 - at)
                code.branch(nearer_end, 0, partial(self._pad_plane, count, own), copy)

    def _pad_plane(self, count: Index, to: Buffer) -> None:
        groups = self._window.groups
        with self._code.loop("group", 0, count * groups) as group:
            self._pad(to + group * (self._channels // groups), self._window.channels // groups)

    def _copy_line(self, line: _Line, first: Index, count: Index, to: Buffer) -> None:
        code, groups = self._code, self._window.groups if self._window.rank > 2 else 1
        for buffer, layout in self._sources:
            *outer, pixels, channels = layout.axes
            source = buffer + layout.offset + sum(map(code.offset, outer, line))
            length = layout.shape[-1]
            assert isinstance(length, int)
            if length == self._channels and Layout.of([pixels, channels]).is_dense:
                self._copy_vectors(source + first * length, to, count * length)
                return
            with code.loop("pixel", 0, count) as x, code.loop("group", 0, groups) as group:
                own, each = (
                    to + x * self._channels + group * (self._channels // groups),
                    length // groups,
                )
                pixel = source + code.offset(pixels, first + x)
                if layout.is_contiguous_along(-1):
                    self._copy_vectors(pixel + group * each, own, each)
                else:
                    with code.loop("channel", 0, each) as channel:
                        at = pixel + code.offset(channels, group * each + channel)
                        code.store(self._conversion.load(at, 1, 1), own + channel, lanes=1)
            to += length

    def _copy_vectors(self, source: Buffer, to: Buffer, count: Index) -> None:
        def copy(at: Index, valid: int) -> None:
            vector = self._conversion.load(source + at, valid, self._code.lanes)
            self._code.store(vector, to + at, valid)

        self._each_vector(count, copy)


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


def each_even_strip(
    kernel: LoopKernel,
    axis: int,
    sizes: tuple[Size, Size, Index],
    emit: Callable[[Index, Index, Index], None],
) -> None:
    """Do as `each_strip` does where the rows are known only at run time. An image's strips differ
    by at most one row, and those of a single image go evenly into the workgroups."""
    code, (images, rows, tallest) = kernel.code, sizes
    strips, sharers = code.divide(rows + tallest - 1, tallest), kernel.grid[axis]
    if images == 1 and sharers != 1:
        strips = code.minimum(code.divide(strips + sharers - 1, sharers) * sharers, rows)
    with code.loop("strip", *kernel.share(images * strips, axis)) as unit:
        image, number = code.digits(unit, [images, strips]) if images != 1 else (0, unit)
        first, stop = code.share(rows, strips, number)
        emit(image, first, stop - first)
