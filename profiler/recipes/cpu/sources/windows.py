"""The source for a convolution's lhs: each row is a window, read from a strip of the image."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ....core.elements import is_float
from ....core.sizes import Size, count_of, highest, lowest
from ....emitters.builder import Index
from ....emitters.loops import Range, Values
from ....emitters.vectors import Buffer
from ....operations.conv import Conv
from ..gemm.nest import LhsSource, LoopState, MultiplyStrip, Sweep
from ..gemm.workgroup import BATCH, Workgroup
from ..microkernels.base import Rows, ShortWord
from .conversions import Conversion
from .strips import Strip, each_even_strip, each_strip


class Windows(LhsSource):
    """K is a series of runs, in each of which the image's elements lie side by side."""

    def __init__(self, workgroup: Workgroup, conv: Conv, conversion: Conversion) -> None:
        super().__init__(workgroup)
        self.source, self.sliding, self.conversion = conv.sliding, conv.sliding.planar, conversion
        self.window = self.sliding.window

    def each_strip(self, multiply: MultiplyStrip) -> None:
        workgroup, window, sliding = self.workgroup, self.window, self.sliding
        (rows, width), down = sliding.output, window.stride[0]
        (tallest, pixels), strip = self._strip_size(), None
        # A run's last word may reach past it, and so past the end of the image.
        needs_copy = self.conversion.is_needed or window.run % self.micro.depth
        if needs_copy or window.is_padded or workgroup.given.layouts or self.source != sliding:
            strip = Strip(workgroup, self.source, self.conversion, pixels, sliding.padded[1])

        def convolve(image: Index, row: Index, height: Index) -> None:
            top = image * sliding.size[0] + row * down
            buffer = workgroup.inputs[0] + top * (sliding.size[1] * window.channels)
            if strip:
                strip.fill(image, row * down, (height - 1) * down + window.span[0])
                buffer = strip.buffer
            count = height * width
            if not isinstance(count, int):
                most = max(highest(count_of(sliding.output)), self.mr)
                count = self.code.bounded(count, lowest(width), most)
            multiply(replace(workgroup.lhs, buffer=buffer), 0, (image * rows + row) * width, count)

        if sliding.is_dynamic:
            each_even_strip(workgroup, BATCH, (sliding.images, rows, tallest), convolve)
        else:
            each_strip(
                workgroup, BATCH, (sliding.images, highest(rows), highest(tallest)), convolve
            )

    def _strip_size(self) -> tuple[Index, Size]:
        """Return the most rows of the result that a strip has, and room enough for its pixels."""
        code, window, area = self.code, self.window, self.config["area"]
        (rows, width), (down, across) = self.sliding.output, window.stride
        halo, padded = window.span[0] - down, self.sliding.padded[1]
        if area and not isinstance(width, int):
            tallest = code.maximum(code.divide(area, code.maximum(width, 1)), 1)
            # A row of the padded image is shorter than `across * width + span`.
            pixels = across * (area + width) + window.span[1] * (area // lowest(width) + 1)
            return tallest, down * pixels + max(halo, 0) * padded
        own: Size = self.config["strip"] or (max(area // highest(width), 1) if area else rows)
        own = min(own, rows) if isinstance(own, int) and isinstance(rows, int) else own
        return own if isinstance(own, int) else code.maximum(own, 1), (own * down + halo) * padded

    def _offset(self, place: list[Index], steps: Sequence[int]) -> Index:
        """Return how far into the strip a place lies, in steps of so many rows and pixels."""
        rows, pixels = place[0] * steps[0], place[1] * steps[1]
        return (rows * self.sliding.padded[1] + pixels) * self.window.channels

    def unused_taps(self, tile: LoopState) -> Sequence[Index]:
        """Count the window's first rows, and first columns, whose weights the tile need not add."""
        return 0, 0

    def used_rows(self, tile: LoopState) -> Range | None:
        """Return bounds on the window's rows that the tile has to add, if it has any."""
        return None

    def over_run(
        self, tile: LoopState, column: Index, sweep: Sweep, steps: Range, rows: Rows, totals: Values
    ) -> Values:
        """Add the run that starts at this column of the window."""
        return sweep(steps, rows, totals)

    def over_k(self, tile: LoopState, sweep: Sweep, totals: Values) -> Values:
        code, window, words = self.code, self.window, self.workgroup.run_words
        image, output = tile.lhs.buffer, self.sliding.output
        if window.groups > 1:
            group = code.divide(tile.panel * self.nr, self.workgroup.n // window.groups)
            image += group * window.run
        pixels = (code.digits(tile.first_row + row, output) for row in range(tile.height))
        corners = [image + self._offset(pixel, window.stride) for pixel in pixels]
        runs = window.kernel[0], window.depth // window.kernel[0] // window.run
        rows, columns = self.unused_taps(tile)

        # A weight of 0 would not hide an infinity past the end of a run.
        rest = window.run % self.micro.depth if is_float(self.micro.lhs) else 0

        def short(starts: Sequence[Buffer], k: Index) -> list[Buffer]:
            return [ShortWord(**vars(s + k * self.micro.depth), valid=rest) for s in starts]

        def one_run(run: Index, totals: Values) -> Values:
            first, depth = run * words, self.micro.depth
            tap = code.digits(run, runs)
            offset = self._offset(tap, window.dilation) - first * depth
            starts = [corner + offset for corner in corners]
            whole = first + words - min(rest, 1)
            steps = first + columns * (window.channels // depth), whole
            totals = self.over_run(
                tile, tap[1], sweep, steps, lambda k: [s + k * depth for s in starts], totals
            )
            return sweep((whole, whole + 1), partial(short, starts), totals) if rest else totals

        first = code.divide(tile.k[0], words)
        stop = first + code.divide(tile.k[1] - tile.k[0], words)
        first = first if rows == 0 else code.maximum(first, rows * runs[1])
        if used := self.used_rows(tile):
            first = code.maximum(first, used[0] * runs[1])
            stop = code.minimum(stop, used[1] * runs[1])
        return code.carry("run", (first, stop, 1), totals, code.register, one_run)
