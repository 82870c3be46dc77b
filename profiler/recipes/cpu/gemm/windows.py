"""The loop nest over a convolution's windows, and its configs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ....core.arithmetic import ceil_div
from ....core.sizes import Size, lowest
from ....core.target import Target
from ....emitters.builder import Index
from ....emitters.loops import Values
from ....operations.conv import Conv
from ....operations.window import Window
from ...base import Candidate
from ..strips import Strip, each_strip, strip_height
from .machine import FIXED_CYCLES, Machine
from .nest import CacheBlock, Nest, Sweep, Tile
from .space import nest_space
from .workgroup import Matrix, Workgroup

# To copy one vector into a strip.
_COPY_CYCLES = 1.5


def window_space(
    recipe: str, operation: Conv, target: Target, pixel_bytes: int
) -> Iterator[Candidate]:
    """Workgroups share strips where there are enough, so that none pads what another uses."""
    window, threads = operation.geometry, target.threads
    one_image = operation.at({"images": 1}).as_matmul()
    l2, rows = target.cache_bytes[1], window.output[0]
    row_bytes = window.padded[1] * window.channels * pixel_bytes * window.stride[0]
    heights = [strip_height(rows, l2 // part // row_bytes) for part in (4, 16)]
    if one_image.inputs[1].bytes > l2 // 2:  # Each strip reads all the weights again.
        heights = [strip_height(rows, 2 * l2 // row_bytes)]
    for rank, height in enumerate(dict.fromkeys(heights)):
        strips = ceil_div(rows, height) * lowest(operation.size("images"))
        shares_strips = threads > 1 and (strips % threads == 0 or strips >= 4 * threads)
        own = replace(target, threads=1) if shares_strips else target
        machine = Machine(replace(one_image, m=height * window.output[1]), own)
        if window.groups > 1:
            machine.widest = operation.n // window.groups
        copying = _COPY_CYCLES * height * row_bytes / target.vector_bytes if window.is_padded else 0
        for each in nest_space(recipe, machine, 1, window.run // machine.word.depth):
            config = each.config.but(
                strip=height if height < rows else 0, gb=threads if shares_strips else 0
            )
            cost = (each.cost - FIXED_CYCLES + copying) * operation.images * rows / height
            yield Candidate(config, FIXED_CYCLES + cost * (1 + 0.01 * rank) / (config["gb"] or 1))


class WindowNest(Nest):
    """K is a series of runs, in each of which the image's elements lie side by side."""

    def __init__(self, workgroup: Workgroup, window: Window, images: Size) -> None:
        depth = workgroup.code.word.depth
        super().__init__(workgroup, workgroup.config["kc"] // depth)
        self.window, self.images = window, images
        self.height = min(self.config["strip"] or window.output[0], window.output[0])
        # These count words.
        self.run, self.pixel_length = window.run // depth, window.channels // depth
        self.row_length = window.padded[1] * self.pixel_length

    def new_strip(self) -> Strip | None:
        """None if the image can be read where it lies."""
        workgroup, window = self.workgroup, self.window
        is_ready = (
            workgroup.lhs.buffer.element == self.code.word.element and not workgroup.given.layouts
        )
        if is_ready and not window.is_padded:
            return None
        return Strip(workgroup, window, self.rows_read(self.height), window.padded[1])

    def rows_read(self, height: int) -> int:
        return (height - 1) * self.window.stride[0] + self.window.span[0]

    def emit(self) -> None:
        workgroup, window, strip = self.workgroup, self.window, self.new_strip()
        rows, width = window.output

        def convolve(image: Index, row: Index, height: int) -> None:
            top = row * window.stride[0]
            lhs = replace(workgroup.lhs, start=(image * window.size[0] + top) * self.row_length)
            if strip:
                strip.fill(image, top, self.rows_read(height))
                lhs = replace(lhs, buffer=strip.buffer, start=strip.start)
            self.multiply_rows(lhs, 0, (image * rows + row) * width, height * width)

        share = partial(workgroup.share, axis=1)
        each_strip(workgroup, share, (self.images, rows, self.height), convolve)

    def word(self, image: Matrix, at: Index) -> str:
        return self.code.splat(image.buffer, image.start + at)

    def over_k(self, block: CacheBlock, tile: Tile, sums: Values, sweep: Sweep) -> Values:
        code, run, groups = self.code, self.run, self.window.groups
        group = code.divide(tile.panel * self.nr, self.operation.n // groups) if groups > 1 else 0
        corners = [self._corner(tile.first_row + row) + group * run for row in range(tile.height)]

        def one_run(start: Index, sums: Values) -> Values:
            offset = self._offset(code.divide(start, run)) - start
            return sweep(
                (start, start + run),
                lambda row, k: self.word(block.lhs, corners[row] + offset + k),
                sums,
            )

        return code.carry("run", (*block.k, run), sums, code.register, one_run)

    def _corner(self, pixel: Index) -> Index:
        """Where a pixel's window starts in its strip."""
        (down, across), width = self.window.stride, self.window.output[1]
        line = self.code.divide(pixel, width)
        return line * (down * self.row_length) + (pixel - line * width) * (
            across * self.pixel_length
        )

    def _offset(self, run: Index) -> Index:
        """From a window's corner to one of its runs."""
        window = self.window
        runs_a_row = window.depth // window.kernel[0] // window.run
        row, (down, across) = self.code.divide(run, runs_a_row), window.dilation
        return row * (down * self.row_length) + (run - row * runs_a_row) * (
            across * self.pixel_length
        )
