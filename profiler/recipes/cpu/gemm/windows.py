"""The loop nest over a convolution's windows, and its configs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from ....core.arithmetic import ceil_div
from ....core.sizes import Size, lowest
from ....core.target import Target
from ....emitters.builder import Index
from ....emitters.loops import Loops, Values
from ....emitters.vectors import Buffer
from ....operations.conv import Conv
from ....operations.window import Window
from ...base import Candidate
from ..strips import Strip, each_strip, strip_height
from .machine import FIXED_CYCLES, Machine
from .nest import Nest, Sweep
from .space import nest_space
from .tiles import CacheBlock, Tile
from .workgroup import Matrix, Workgroup

# To copy one vector into a strip.
_COPY_CYCLES = 1.5


def window_space(
    recipe: str, operation: Conv, target: Target, pixel_bytes: int
) -> Iterator[Candidate]:
    window = operation.geometry
    row_bytes = window.padded[1] * window.channels * pixel_bytes * window.stride[0]

    def of_strip(machine: Machine, height: int) -> Iterator[Candidate]:
        copying = _COPY_CYCLES * height * row_bytes / target.vector_bytes if window.is_padded else 0
        for each in nest_space(recipe, machine, 1, window.run // machine.word.depth):
            yield Candidate(each.config, each.cost + copying)

    return space_by_strips(operation, target, row_bytes, of_strip)


def space_by_strips(
    operation: Conv,
    target: Target,
    row_bytes: int,
    of_strip: Callable[[Machine, int], Iterator[Candidate]],
) -> Iterator[Candidate]:
    """From the configs of one strip of some height, those of the whole convolution.

    Workgroups share strips where there are enough, so that none pads what another uses.
    """
    window, threads = operation.geometry, target.threads
    one_image = operation.at({"images": 1}).as_matmul()
    l2, rows = target.cache_bytes[1], window.output[0]
    # Each strip reads all the weights again.
    limits = (2 * l2,) if one_image.inputs[1].bytes > l2 // 2 else (l2 // 4, l2 // 16)
    heights = dict.fromkeys(strip_height(rows, limit // row_bytes) for limit in limits)
    for rank, height in enumerate(heights):
        strips = ceil_div(rows, height) * lowest(operation.size("images"))
        shares_strips = threads > 1 and (strips % threads == 0 or strips >= 4 * threads)
        own = replace(target, threads=1) if shares_strips else target
        machine = Machine(replace(one_image, m=height * window.output[1]), own)
        if window.groups > 1:
            machine.widest = operation.n // window.groups
        for each in of_strip(machine, height):
            config = each.config.but(
                strip=height if height < rows else 0, gb=threads if shares_strips else 0
            )
            cost = (each.cost - FIXED_CYCLES) * operation.images * rows / height
            yield Candidate(config, FIXED_CYCLES + cost * (1 + 0.01 * rank) / (config["gb"] or 1))


class WindowNest(Nest):
    """K is a series of runs, in each of which the image's elements lie side by side."""

    prefetches_lhs = False  # Windows overlap, and a strip was written just now.

    def __init__(self, workgroup: Workgroup, window: Window, images: Size) -> None:
        # Even one filter is packed a word at a time, since runs are not whole granules of K.
        workgroup.rhs = replace(workgroup.rhs, transposed=True)
        super().__init__(workgroup, workgroup.config["kc"])
        self.window, self.images = window, images

    def emit(self) -> None:
        workgroup, window = self.workgroup, self.window
        is_ready = workgroup.lhs.buffer.element == self.code.word.element

        def multiply(buffer: Buffer, start: Index, origin: Index, count: int) -> None:
            self.multiply_rows(replace(workgroup.lhs, buffer=buffer, start=start), 0, origin, count)

        new_strip = partial(Strip, workgroup, window)
        each_window_strip(workgroup, window, self.images, new_strip, multiply, is_ready=is_ready)

    def word(self, image: Matrix, at: Index) -> str:
        return self.code.splat(image.buffer, image.start + at)

    def over_k(self, block: CacheBlock, tile: Tile, sums: Values, sweep: Sweep) -> Values:
        code, run, groups = self.code, self.window.run, self.window.groups
        group = code.divide(tile.panel * self.nr, self.operation.n // groups) if groups > 1 else 0
        corners = [
            window_corner(code, self.window, tile.first_row + row) + group * run
            for row in range(tile.height)
        ]

        def one_run(start: Index, sums: Values) -> Values:
            offset = run_offset(code, self.window, code.divide(start, run)) - start
            return sweep(
                (start, start + run),
                lambda row, k: self.word(block.lhs, corners[row] + offset + k),
                sums,
            )

        return code.carry("run", (*block.k, run), sums, code.register, one_run)


def each_window_strip(
    workgroup: Workgroup,
    window: Window,
    images: Size,
    new_strip: Callable[[int, int], Strip],
    multiply: Callable[[Buffer, Index, Index, int], None],
    *,
    is_ready: bool,
) -> None:
    """`multiply` gets where a strip's padded rows start, its first pixel of the result, and how
    many it has. An image that `is_ready` is not copied unless it needs padding."""
    (rows, width), down = window.output, window.stride[0]
    tallest, strip = min(workgroup.config["strip"] or rows, rows), None
    if not is_ready or window.is_padded or workgroup.given.layouts:
        strip = new_strip((tallest - 1) * down + window.span[0], window.padded[1])

    def convolve(image: Index, row: Index, height: int) -> None:
        buffer = workgroup.inputs[0]
        start = (image * window.size[0] + row * down) * (window.size[1] * window.channels)
        if strip:
            strip.fill(image, row * down, (height - 1) * down + window.span[0])
            buffer, start = strip.buffer, strip.start
        multiply(buffer, start, (image * rows + row) * width, height * width)

    each_strip(workgroup, partial(workgroup.share, axis=1), (images, rows, tallest), convolve)


def window_corner(code: Loops, window: Window, pixel: Index) -> Index:
    """Where a pixel's window starts in its strip."""
    (down, across), (line, column) = window.stride, code.digits(pixel, window.output)
    return (line * (down * window.padded[1]) + column * across) * window.channels


def run_offset(code: Loops, window: Window, run: Index) -> Index:
    """From a window's corner to one of its runs."""
    row, column = code.digits(
        run, (window.kernel[0], window.depth // window.kernel[0] // window.run)
    )
    down, across = window.dilation
    return (row * (down * window.padded[1]) + column * across) * window.channels
