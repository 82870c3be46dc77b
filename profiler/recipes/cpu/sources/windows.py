"""The source for a convolution's lhs: each row is a window, read from a strip of the image."""

from dataclasses import replace

from ....emitters.builder import Index
from ....emitters.loops import Values
from ....operations.conv import Conv
from ..gemm.nest import LhsSource, LoopState, MultiplyStrip, Sweep
from ..gemm.workgroup import BATCH, Workgroup
from .conversions import Conversion
from .strips import Strip, each_strip


class Windows(LhsSource):
    """K is a series of runs, in each of which the image's elements lie side by side."""

    def __init__(self, workgroup: Workgroup, conv: Conv, conversion: Conversion) -> None:
        super().__init__(workgroup)
        self.window, self.images, self.conversion = conv.geometry, conv.size("images"), conversion

    def each_strip(self, multiply: MultiplyStrip) -> None:
        workgroup, window = self.workgroup, self.window
        (rows, width), down = window.output, window.stride[0]
        tallest, strip = min(self.config["strip"] or rows, rows), None
        # A run's last word may reach past it, and so past the end of the image.
        needs_copy = self.conversion.is_needed or window.run % self.micro.depth
        if needs_copy or window.is_padded or workgroup.given.layouts:
            size = (tallest - 1) * down + window.span[0], window.padded[1]
            strip = Strip(workgroup, window, self.conversion, *size)

        def convolve(image: Index, row: Index, height: int) -> None:
            top = image * window.size[0] + row * down
            buffer = workgroup.inputs[0] + top * (window.size[1] * window.channels)
            if strip:
                strip.fill(image, row * down, (height - 1) * down + window.span[0])
                buffer = strip.buffer
            lhs = replace(workgroup.lhs, buffer=buffer)
            multiply(lhs, 0, (image * rows + row) * width, height * width)

        each_strip(workgroup, BATCH, (self.images, rows, tallest), convolve)

    def _offset(self, place: list[Index], steps: tuple[int, int]) -> Index:
        """Return how far into the strip a place lies, in steps of so many rows and pixels."""
        rows, pixels = place[0] * steps[0], place[1] * steps[1]
        return (rows * self.window.padded[1] + pixels) * self.window.channels

    def over_k(self, tile: LoopState, sweep: Sweep, totals: Values) -> Values:
        code, window, words = self.code, self.window, self.workgroup.run_words
        image = tile.lhs.buffer
        if window.groups > 1:
            group = code.divide(tile.panel * self.nr, self.workgroup.n // window.groups)
            image += group * window.run
        pixels = (code.digits(tile.first_row + row, window.output) for row in range(tile.height))
        corners = [image + self._offset(pixel, window.stride) for pixel in pixels]
        runs = window.kernel[0], window.depth // window.kernel[0] // window.run

        def one_run(run: Index, totals: Values) -> Values:
            first, depth = run * words, self.micro.depth
            offset = self._offset(code.digits(run, runs), window.dilation) - first * depth
            starts = [corner + offset for corner in corners]
            return sweep((first, first + words), lambda k: [s + k * depth for s in starts], totals)

        first = code.divide(tile.k[0], words)
        count = code.divide(tile.k[1] - tile.k[0], words)
        return code.carry("run", (first, first + count, 1), totals, code.register, one_run)
