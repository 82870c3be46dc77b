"""Test inputs for an operation, and the answers that numpy gives for them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..core.dtypes import BYTES, is_float
from ..core.operation import Operation
from ..core.window import Window
from .activations import apply_tail
from .arrays import NUMPY_TYPES, Array
from .verify import Case

_SIGNIFICAND_BITS = {"f64": 53, "f32": 24, "f16": 11, "bf16": 8}
_TAIL = 32
_STEEPEST_ACTIVATION = 1.3


@dataclass(frozen=True)
class OperationWorkload:
    """The recipe for an operation's inputs; the worker makes the arrays."""

    operation: Operation

    def inputs(self) -> list[Array]:
        return [*self._stored(*self._random_operands()), *self._fused()]

    def weights(self) -> list[int]:
        return [1] * self.operation.constant_weights

    def cases(self) -> list[Case]:
        return [self._exact_case(), self._random_case()]

    def numpy_rival(self) -> Callable[[], object]:
        """numpy at its best: on types that BLAS has, converted beforehand, and with no tail."""
        operation = self.operation
        dtype = np.float64 if operation.input_type == "f64" else np.float32
        if operation.window:
            image, filters = (array.astype(dtype) for array in self._random_operands())
            return lambda: self._product(image, filters)
        lhs, rhs = (array.astype(dtype, copy=False) for array in self.inputs()[:2])
        lhs = lhs.swapaxes(-1, -2) if operation.lhs_transposed else lhs
        rhs = rhs.swapaxes(-1, -2) if operation.rhs_transposed else rhs
        out = np.empty(operation.result_shape, dtype)
        return lambda: np.matmul(lhs, rhs, out=out)

    def _shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """As the reference holds them: row-major, and an image in NHWC."""
        operation = self.operation
        if window := operation.window:
            return (window.images, *window.size, window.channels), (operation.k, operation.n)
        batch = operation.result_shape[:-2]
        return (*batch, operation.m, operation.k), (*batch, operation.k, operation.n)

    def _stored(self, lhs: Array, rhs: Array) -> list[Array]:
        operation = self.operation
        if window := operation.window:
            rhs = rhs.reshape(*window.kernel, window.channels, operation.n)
        if operation.layout == "nchw":
            lhs, rhs = lhs.transpose(0, 3, 1, 2), rhs.transpose(3, 2, 0, 1)
        flips = (operation.lhs_transposed, operation.rhs_transposed)
        return [
            np.ascontiguousarray(
                array.swapaxes(-1, -2) if flip else array, NUMPY_TYPES[operation.input_type]
            )
            for array, flip in zip((lhs, rhs), flips, strict=True)
        ]

    def _product(self, lhs: Array, rhs: Array) -> Array:
        multiply = _wrapping_product if lhs.dtype == np.int32 else np.matmul
        window = self.operation.window
        if not window:
            return multiply(lhs, rhs)
        result = multiply(_patches(lhs, window), rhs).reshape(window.images, *window.output, -1)
        return result.transpose(0, 3, 1, 2) if self.operation.layout == "nchw" else result

    def _fused(self) -> list[Array]:
        random, dtype = np.random.default_rng(3), NUMPY_TYPES[self.operation.result_type]
        scale = 1 if is_float(self.operation.result_type) else 100
        shapes = [shape for shape, _ in self.operation.operands[2:]]
        return [(scale * random.uniform(-1, 1, shape)).astype(dtype) for shape in shapes]

    def _case(self, label: str, lhs: Array, rhs: Array, product: Array, bound: float) -> Case:
        operation, fused = self.operation, self._fused()
        inputs = [*self._stored(lhs, rhs), *fused]
        if not operation.tail:
            return Case(label, inputs, [product], bound)
        if not is_float(operation.result_type):
            return Case(label, inputs, [apply_tail(operation, product.astype(np.int32), fused)])
        # Each step rounds, and activations are approximated to a few units of f32's last place.
        bits = min(_SIGNIFICAND_BITS[operation.result_type], 22)
        slack = 2.0**-bits * 2 * len(operation.tail) * (float(abs(product).max()) + 2)
        expected = apply_tail(operation, product.astype(np.float64), fused)
        return Case(label, inputs, [expected], _STEEPEST_ACTIVATION * bound + slack)

    def _exact_case(self) -> Case:
        """Small integers, whose sums are exact in the accumulator whatever their order."""
        operation, random = self.operation, np.random.default_rng(1)
        exact_up_to = 2 ** min(_SIGNIFICAND_BITS.get(operation.result_type, 24), 24)
        values = np.array([-2, -1, 1, 2] if 4 * operation.k <= exact_up_to else [-1, 1], np.int8)
        lhs, rhs = (
            values[random.integers(len(values), size=shape, dtype=np.int8)]
            for shape in self._shapes()
        )
        # The last terms are all positive, so a dropped tail of K cannot cancel out.
        lhs[..., -_TAIL:], rhs[..., -_TAIL:, :] = abs(lhs[..., -_TAIL:]), abs(rhs[..., -_TAIL:, :])
        if operation.k > exact_up_to:
            # Each row keeps the tail and every nth term; rows take turns, so all of K is covered.
            stride = operation.k // (exact_up_to - _TAIL) + 1
            lines = rhs.T if operation.window else lhs
            turn = np.arange(lines.shape[-2])[:, None] % stride
            lines[..., :-_TAIL] *= np.arange(operation.k - _TAIL) % stride == turn
        expected = self._product(lhs.astype(np.float32), rhs.astype(np.float32))
        return self._case("small integers", lhs, rhs, expected, 0)

    def _random_operands(self) -> tuple[Array, Array]:
        element, random = self.operation.input_type, np.random.default_rng(2)
        dtype = NUMPY_TYPES[element]

        def draw(shape: tuple[int, ...]) -> Array:
            if not is_float(element):
                bound = 2 ** (8 * dtype.itemsize - 1)
                return random.integers(-bound, bound, shape, dtype)
            unit = random.random(shape, np.float64 if element == "f64" else np.float32)
            reals: Array = (2 * unit - 1).astype(dtype, copy=False)
            return reals

        lhs_shape, rhs_shape = self._shapes()
        return draw(lhs_shape), draw(rhs_shape)

    def _random_case(self) -> Case:
        operation = self.operation
        lhs, rhs = self._random_operands()
        if operation.input_type == "i32":
            return self._case("random integers", lhs, rhs, self._product(lhs, rhs), 0)
        expected = self._product(lhs.astype(np.float64), rhs.astype(np.float64))
        if not is_float(operation.input_type):
            wrapped = expected.astype(np.int64).astype(np.int32)
            return self._case("random integers", lhs, rhs, wrapped, 0)
        return self._case("random reals", lhs, rhs, expected, error_bound(operation))


def error_bound(operation: Operation) -> float:
    """How far a correct kernel can be from the exact product of inputs uniform in (-1, 1).

    Terms have a deviation of 1/3, and the sum after i of them sqrt(i)/3. Each addition rounds by
    a random part of that, so the error grows as K, with a deviation of 0.1 K roundoffs. The
    worst-case bound grows as K squared, and would pass a kernel that lost precision.
    """
    k, roundoff = operation.k, 2.0 ** -_SIGNIFICAND_BITS[operation.result_type]
    roundoffs = 2.0 * k + 4
    if operation.result_type == "f64":
        roundoffs *= 2  # The reference is no more precise than the kernel.
    if BYTES[operation.input_type] < BYTES[operation.result_type]:
        roundoffs += k**1.5 / 4  # Tensor cores truncate, so their errors share a sign.
    return float(roundoff * roundoffs)


def _patches(image: Array, window: Window) -> Array:
    """A row for each pixel of the result."""
    margins = [(0, 0), *((size, size) for size in window.padding), (0, 0)]
    (sh, sw), (dh, dw), (kh, kw) = window.stride, window.dilation, window.kernel
    span = ((kh - 1) * dh + 1, (kw - 1) * dw + 1)
    views = np.lib.stride_tricks.sliding_window_view(np.pad(image, margins), span, axis=(1, 2))
    return views[:, ::sh, ::sw, :, ::dh, ::dw].transpose(0, 1, 2, 4, 5, 3).reshape(-1, window.depth)


def _wrapping_product(lhs: Array, rhs: Array) -> Array:
    """An i32 product modulo 2**32, from 16-bit halves that f64 BLAS multiplies exactly."""
    total = np.zeros((*lhs.shape[:-1], rhs.shape[-1]), np.int64)
    step = 1 << 20
    for start in range(0, lhs.shape[-1], step):
        (left_low, left_high), (right_low, right_high) = (
            ((part & 0xFFFF).astype(np.float64), (part >> 16).astype(np.float64))
            for part in (lhs[..., start : start + step], rhs[..., start : start + step, :])
        )
        total += (left_low @ right_low).astype(np.int64)
        total += (left_low @ right_high + left_high @ right_low).astype(np.int64) << 16
    return total.astype(np.int32)
