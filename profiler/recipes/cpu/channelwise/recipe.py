"""The `channelwise` recipe: what it takes, and its configs."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product
from math import prod

from ....core.arithmetic import ceil_div, even_block
from ....core.target import Target
from ....emitters.builder import Function, Tensor
from ....emitters.epilogue import Operands, centred, taking_floats
from ....emitters.vectors import CACHE_LINE_BYTES
from ....operations.base import Operation
from ....operations.conv import Conv
from ....operations.pool import Pool
from ....operations.quantized import QuantizedProduct
from ...base import Candidate, Knob, Recipe
from ...config import Config, Dispatch
from ..sources.conversions import zero_point
from .kernel import WIDEST_UNROLLED, SlidingKernel, Windowed, channelwise_sharing, sliding_of
from .transposed import SpreadKernel

# A transposed window's columns are always unrolled.
_WIDEST_TRANSPOSED = 64
# A width that is known only at run time needs code for every narrower tile.
_WIDEST_DYNAMIC_TILE = 7
_DYNAMIC_SHARE = 0.7
# Sums of so many products of centred bytes are exact in f32.
_MOST_QUANTIZED_TAPS = 2**24 // 255**2


class Channelwise(Recipe[Windowed]):
    name = "channelwise"
    help = "explicit loops with vectors along the channels, and no padded copy"
    backend = "cpu"
    operation_type = Operation
    knobs = (
        Knob("mr", "the register tile has {} pixels", is_required=True, highest=32),
        Knob("vectors", "and {} vectors of channels", is_required=True, highest=16),
        Knob("gm", "{} workgroups share the rows"),
        Knob("gn", "{} workgroups share the channels"),
    )
    takes_ranges = True

    def supports(self, operation: Windowed, target: Target) -> bool:
        if isinstance(operation, QuantizedProduct):
            conv = operation.product
            return isinstance(conv, Conv) and conv.is_depthwise and conv.k <= _MOST_QUANTIZED_TAPS
        if isinstance(operation, Conv):
            is_channelwise = operation.is_depthwise or _is_transposed_depthwise(operation)
            return is_channelwise and operation.input_type in ("f32", "f16", "bf16")
        return isinstance(operation, Pool)

    def space(self, operation: Windowed, target: Target, slices: int) -> Iterable[Candidate]:
        return _space(operation, target)

    def emit(
        self, function: Function, dispatch: Dispatch[Windowed], target: Target, given: Operands
    ) -> list[Tensor]:
        operation = dispatch.operation
        if not isinstance(operation, QuantizedProduct):
            kind = SpreadKernel if sliding_of(operation).window.is_spread else SlidingKernel
            return kind(target, dispatch, given, operation.outputs[0].element).slide(function)
        lhs, zero, rhs, rhs_zero = operation.split(given.tensors)
        given = given.with_tensors(lhs, centred(function.weights, rhs, rhs_zero, "f32"), zero)
        given = replace(given, epilogue=taking_floats(given.epilogue))
        kernel = SlidingKernel(target, dispatch, given, "f32")
        kernel.zero = zero_point(kernel.code, kernel.bound(zero), lhs.element)
        return kernel.slide(function)


def _is_transposed_depthwise(operation: Conv) -> bool:
    window = operation.geometry
    is_dense = max(*window.dilation, *window.stride) == 1
    is_narrow = window.kernel[-1] <= _WIDEST_TRANSPOSED and window.spread[-1] <= _WIDEST_TRANSPOSED
    return (
        window.is_spread
        and is_dense
        and is_narrow
        and window.groups == window.channels == operation.n
    )


def _space(operation: Windowed, target: Target) -> Iterator[Candidate]:
    sliding = sliding_of(operation)
    window, is_dynamic = sliding.window, not isinstance(sliding.output[-1], int)
    width, lanes = window.output[-1], target.vector_bytes // 4
    rows, columns = prod(window.kernel[:-1]), window.kernel[-1]
    channels = ceil_div(window.channels, lanes)
    weights = columns if columns <= WIDEST_UNROLLED else 1
    for limit, vectors in product((1, 2, 4, 6, 7, 8, 12, 14), (1, 2, 4, 8)):
        mr = min(limit, width, _WIDEST_DYNAMIC_TILE) if is_dynamic else even_block(width, limit)
        # Pixels that may be padding take registers for their masks and their selections.
        room = target.vector_registers * (_DYNAMIC_SHARE if is_dynamic else 1)
        if vectors * mr + min(weights, mr) + 1 > room or vectors > channels:
            continue
        pixels = min((mr - 1) * window.stride[-1] + window.span[-1], mr * columns)
        # Two loads or FMAs in a cycle, and four cycles from one tap of a sum to the next.
        step = max(vectors * (pixels + columns) / 2, vectors * mr * columns / 2, 4 * columns)
        tile = rows * (step + 2) + 2 * mr * vectors + 6
        cycles = window.pixels / mr * channels / vectors * tile
        # Half a cache line at a time is slower from beyond L1.
        cycles *= 1.05 if vectors * target.vector_bytes < CACHE_LINE_BYTES else 1
        cycles *= (
            1 + (0.02 if width % mr and not is_dynamic else 0) + (0.02 if channels % vectors else 0)
        )
        for knobs, time in channelwise_sharing(operation, target, vectors).options():
            config = Config.of(Channelwise.name, mr=mr, vectors=vectors, **knobs)
            yield Candidate(config, cycles * time)
