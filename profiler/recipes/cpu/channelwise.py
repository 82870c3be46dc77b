"""The `channelwise` recipe, for depthwise convolutions and pooling: vectors run along the channels.

A register tile is a few neighbouring pixels of one row. Taps that fall in the padding are left out.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import product

from ...core.arithmetic import ceil_div, even_block
from ...core.elements import is_float
from ...core.sizes import count_of
from ...core.target import Target
from ...emitters.activations import bounded, larger, minus_infinity
from ...emitters.builder import Function, Index, Tensor
from ...emitters.bytes import zero_point
from ...emitters.epilogue import Operands, centred, on_whole_reals
from ...emitters.loops import Values
from ...emitters.vectors import Vectors, vector_type
from ...emitters.words import CACHE_LINE_BYTES, Word
from ...operations.base import Operand, Operation
from ...operations.conv import Conv
from ...operations.pool import Pool
from ...operations.quantized import QuantizedProduct
from ...operations.window import Window
from ..base import Candidate, Knob, Recipe
from ..config import Config, Dispatch
from .loop_kernel import LoopKernel, if_several, workgroup_counts

CHANNELWISE_KNOBS = (
    Knob("mr", "the register tile has {} pixels", is_required=True, highest=32),
    Knob("vectors", "and {} vectors of channels", is_required=True, highest=16),
    Knob("gm", "{} workgroups share the rows"),
)
# Wider windows are a loop, unless a part of them is padding.
_WIDEST_UNROLLED = 11


# Sums of so many products of centred bytes are exact in f32.
_MOST_QUANTIZED_TAPS = 2**24 // 255**2
Windowed = Conv | Pool | QuantizedProduct


class Channelwise(Recipe[Windowed]):
    name = "channelwise"
    help = "explicit loops with vectors along the channels, and no padded copy"
    backend = "cpu"
    operation_type = Operation
    knobs = CHANNELWISE_KNOBS
    takes_ranges = True

    def supports(self, operation: Windowed, target: Target) -> bool:
        if isinstance(operation, QuantizedProduct):
            conv = operation.product
            return isinstance(conv, Conv) and conv.is_depthwise and conv.k <= _MOST_QUANTIZED_TAPS
        if isinstance(operation, Conv):
            is_real = Word.of(operation.input_type).element == "f32"
            return operation.is_depthwise and is_real
        return isinstance(operation, Pool)

    def space(self, operation: Windowed, target: Target, slices: int) -> Iterable[Candidate]:
        return channelwise_space(self.name, _window_of(operation), target)

    def emit(
        self, function: Function, dispatch: Dispatch[Windowed], target: Target, given: Operands
    ) -> list[Tensor]:
        operation, code = dispatch.operation, Vectors("f32", target.vector_bytes)
        shared = code, _window_of(operation), dispatch.config
        if isinstance(operation, QuantizedProduct):
            lhs, zero, rhs, rhs_zero = operation.split(given.tensors)
            tensors = (
                lhs,
                centred(function.weights, rhs, rhs_zero, "f32"),
                *([zero] if isinstance(zero, Tensor) else []),
            )
            epilogue = on_whole_reals(given.epilogue)
            slider = Slider(
                *shared, Operands(tensors, epilogue, given.fused), operation.outputs[0], "f32"
            )
            own = slider.kernel.inputs[2] if isinstance(zero, Tensor) else zero
            slider.zero = zero_point(code, own, lhs.element, "i32")
        else:
            kind = (
                Slider
                if isinstance(operation, Conv)
                else _Maximum
                if operation.takes_maximum
                else _Sum
            )
            slider = kind(*shared, given, operation.outputs[0])
        return [slider.call(function)]


def _window_of(operation: Windowed) -> Window:
    window = (operation.product if isinstance(operation, QuantizedProduct) else operation).window
    assert window
    return window


def channelwise_space(recipe: str, window: Window, target: Target) -> Iterator[Candidate]:
    (height, width), lanes = window.output, target.vector_bytes // 4
    rows, columns = window.kernel
    channels = ceil_div(window.channels, lanes)
    held = columns if columns <= _WIDEST_UNROLLED else 1
    work = 8 * window.pixels * window.depth * window.groups
    for limit, vectors in product((1, 2, 4, 6, 7, 8, 12, 14), (1, 2, 4, 8)):
        mr = even_block(width, limit)
        if vectors * mr + min(held, mr) + 1 > target.vector_registers or vectors > channels:
            continue
        pixels = min((mr - 1) * window.stride[1] + window.span[1], mr * columns)
        # Two loads or FMAs in a cycle, and four cycles from one tap of a sum to the next.
        step = max(vectors * (pixels + columns) / 2, vectors * mr * columns / 2, 4 * columns)
        tile = rows * (step + 2) + 2 * mr * vectors + 6
        cycles = window.images * height * width / mr * channels / vectors * tile
        # Half a cache line at a time is slower from beyond the first cache.
        cycles *= 1.05 if vectors * target.vector_bytes < CACHE_LINE_BYTES else 1
        cycles *= 1 + 0.02 * bool(width % mr) + 0.02 * bool(channels % vectors)
        for workgroups in workgroup_counts(target, work, window.images * height):
            config = Config.of(recipe, mr=mr, vectors=vectors, gm=if_several(workgroups))
            yield Candidate(config, cycles / workgroups)


class Slider:
    """A depthwise convolution. Subclasses change what a tap does."""

    def __init__(
        self,
        code: Vectors,
        window: Window,
        config: Config,
        given: Operands,
        result: Operand,
        element: str = "",
    ) -> None:
        self.code, self.window, self.config, self._shape = code, window, config, result.shape
        sizes = (1, count_of(result.shape[:-1]), window.channels)
        self.kernel = LoopKernel(code, given, sizes, element or result.element, [config["gm"]])

        self.zero = ""
        """The zero point of a quantised image."""

    def start(self) -> str:
        return self.code.zeros(self.code.lanes, self.code.word.element)

    def pixel(self, at: Index, valid: int) -> str:
        code, element, lanes = self.code, self.kernel.given.lhs.element, self.code.lanes
        vector = code.load(self.kernel.inputs[0], at, valid, lanes)
        if not is_float(element):
            vector, element = code.convert(vector, lanes, element, "i32"), "i32"
        if self.zero:
            vector = code.value(
                "v", f"arith.subi {vector}, {self.zero} : {vector_type(lanes, element)}"
            )
        return code.convert(vector, lanes, element, "f32")

    def weight(self, tap: Index, channel: Index, valid: int) -> str:
        at = tap * self.window.channels + channel
        return self.code.words_along_k(self.kernel.inputs[1], at, valid, self.code.lanes)

    def add_tap(self, total: str, pixel: str, weight: str) -> str:
        return self.code.multiply_add(pixel, weight, total)

    def call(self, function: Function) -> Tensor:
        code, window, mr = self.code, self.window, self.config["mr"]
        height, width = window.output
        last_whole = (window.size[1] + window.padding[1] - window.span[1]) // window.stride[1]
        inner = range(
            ceil_div(ceil_div(window.padding[1], window.stride[1]), mr),
            min(last_whole + 1, width) // mr,
        )
        with code.loop("row", *self.kernel.share(self._shape[0] * height)) as row:
            for tile in range(ceil_div(width, mr)):
                if tile not in inner:
                    self._tiles(row, tile * mr, min(mr, width - tile * mr))
                elif tile == inner.start:
                    with code.loop("x", inner.start * mr, inner.stop * mr, mr) as x:
                        self._tiles(row, x, mr)
        return self.kernel.call(function, self._shape, (mr, self.config["vectors"] * code.lanes, 1))

    def _tiles(self, row: Index, x: Index, count: int) -> None:
        channels, step = self.window.channels, self.config["vectors"] * self.code.lanes
        whole = channels // step * step
        if whole:
            with self.code.loop("channel", 0, whole, step) as channel:
                self._tile(row, x, count, channel, step)
        if whole < channels:
            self._tile(row, x, count, whole, channels - whole)

    def _tile(self, row: Index, x: Index, count: int, channel: Index, width: int) -> None:
        code, window, vectors = self.code, self.window, self.kernel.vectors(width)
        (height, length), (down, across), (rows, columns) = (
            window.size,
            window.dilation,
            window.kernel,
        )
        image, y = (
            code.digits(row, [self._shape[0], window.output[0]])
            if self._shape[0] != 1
            else (0, row)
        )
        top, left = (
            y * window.stride[0] - window.padding[0],
            x * window.stride[1] - window.padding[1],
        )
        bounds: tuple[Index, Index] = 0, rows
        if window.padding[0] or window.after[0]:
            first, stop = (code.ceil_divide(code.maximum(at - top, 0), down) for at in (0, height))
            bounds = first, code.minimum(stop, rows)

        def taps(ky: Index, own: Sequence[Index], sums: Values) -> Values:
            line, sums = (image * height + top + ky * down) * length, list(sums)
            for number, (lane, valid) in enumerate(vectors):
                pixel = cache(
                    lambda at, lane=lane, valid=valid: self.pixel(
                        (line + at) * window.channels + channel + lane, valid
                    )
                )
                weights = [self.weight(ky * columns + kx, channel + lane, valid) for kx in own]
                for at, place, tap in _in_reading_order(count, window.stride[1], across, own):
                    total, at = number * count + place, at + left
                    if isinstance(at, int) and not 0 <= at < length:
                        continue
                    sums[total] = self.add_tap(sums[total], pixel(at), weights[tap])
            return sums

        def one_row(ky: Index, sums: Values) -> Values:
            if columns <= _WIDEST_UNROLLED or window.padding[1] or window.after[1]:
                return taps(ky, range(columns), sums)
            return code.carry(
                "kx", (0, columns, 1), sums, code.register, lambda kx, s: taps(ky, [kx], s)
            )

        sums = code.carry(
            "ky", (*bounds, 1), [self.start()] * (count * len(vectors)), code.register, one_row
        )
        totals = [
            code.convert(total, code.lanes, code.word.element, self.kernel.element)
            for total in sums
        ]
        self._finish(row * window.output[1] + x, count, channel, vectors, totals)

    def _finish(
        self,
        first: Index,
        count: int,
        channel: Index,
        vectors: Sequence[tuple[int, int]],
        sums: Values,
    ) -> None:
        code, kernel = self.code, self.kernel
        if kernel.epilogue.is_light:
            for total, ((lane, valid), place) in zip(
                sums, product(vectors, range(count)), strict=True
            ):
                kernel.finish(0, first + place, channel + lane, valid, total)
            return
        sum_at = kernel.spilled(sums, kernel.element)
        finishers = [kernel.finisher(0, channel + lane, valid) for lane, valid in vectors]
        with code.loop("pixel", 0, count) as pixel:
            for place, finish in enumerate(finishers):
                finish(first + pixel, sum_at(place * count + pixel))


def _in_reading_order(
    count: int, stride: int, dilation: int, taps: Sequence[Index]
) -> list[tuple[Index, int, int]]:
    """Each use of a pixel: its column, which of the tile's pixels uses it, and by which tap."""
    uses = sorted(
        product(range(count), range(len(taps))), key=lambda u: u[0] * stride + u[1] * dilation
    )
    return [(taps[tap] * dilation + place * stride, place, tap) for place, tap in uses]


class _Sum(Slider):
    def weight(self, tap: Index, channel: Index, valid: int) -> str:
        return ""

    def add_tap(self, total: str, pixel: str, weight: str) -> str:
        return self.code.add(total, pixel)


class _Maximum(_Sum):
    def start(self) -> str:
        return minus_infinity(self.code)

    def add_tap(self, total: str, pixel: str, weight: str) -> str:
        if is_float(self.kernel.given.lhs.element):
            return larger(self.code, total, pixel)
        return bounded(self.code, total, "olt", pixel)
