"""Test inputs for an operation, and the answers that numpy gives for them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..core.dtypes import BYTES, is_float
from ..core.operation import Operation
from .arrays import NUMPY_TYPES, Array
from .verify import Case

_SIGNIFICAND_BITS = {"f64": 53, "f32": 24, "f16": 11, "bf16": 8}
_TAIL = 32


@dataclass(frozen=True)
class OperationWorkload:
    """The recipe for an operation's inputs; the worker makes the arrays."""

    operation: Operation

    def inputs(self) -> list[Array]:
        return self._stored(*self._random_operands())

    def cases(self) -> list[Case]:
        return [self._exact_case(), self._random_case()]

    def numpy_rival(self) -> Callable[[], object]:
        """numpy at its best: on types that BLAS has, converted beforehand, into a kept output."""
        operation = self.operation
        dtype = np.float64 if operation.input_type == "f64" else np.float32
        lhs, rhs = (array.astype(dtype, copy=False) for array in self.inputs())
        lhs = lhs.swapaxes(-1, -2) if operation.lhs_transposed else lhs
        rhs = rhs.swapaxes(-1, -2) if operation.rhs_transposed else rhs
        out = np.empty(operation.result_shape, dtype)
        return lambda: np.matmul(lhs, rhs, out=out)

    def _shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        operation = self.operation
        batch = operation.result_shape[:-2]
        return (*batch, operation.m, operation.k), (*batch, operation.k, operation.n)

    def _stored(self, lhs: Array, rhs: Array) -> list[Array]:
        operation = self.operation
        flips = (operation.lhs_transposed, operation.rhs_transposed)
        return [
            np.ascontiguousarray(
                array.swapaxes(-1, -2) if flip else array, NUMPY_TYPES[operation.input_type]
            )
            for array, flip in zip((lhs, rhs), flips, strict=True)
        ]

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
            turn = np.arange(operation.m)[:, None] % stride
            lhs[..., :-_TAIL] *= np.arange(operation.k - _TAIL) % stride == turn
        expected = lhs.astype(np.float32) @ rhs.astype(np.float32)
        return Case("small integers", self._stored(lhs, rhs), [expected])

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
        inputs = self._stored(lhs, rhs)
        if operation.input_type == "i32":
            return Case("random integers", inputs, [_wrapping_product(lhs, rhs)])
        expected = lhs.astype(np.float64) @ rhs.astype(np.float64)
        if not is_float(operation.input_type):
            return Case("random integers", inputs, [expected.astype(np.int64).astype(np.int32)])
        return Case("random reals", inputs, [expected], error_bound(operation))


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
