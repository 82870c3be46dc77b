"""Test inputs for sums of products, and how far a right kernel can be from their exact result."""

from collections.abc import Sequence

import numpy as np

from ..core.arrays import Array
from ..core.elements import SIGNIFICAND_BITS

_LAST_TERMS = 32
_STEEPEST_ACTIVATION = 1.3


def exact_operands(
    lhs_shape: Sequence[int], rhs_shape: Sequence[int], k: int, accumulator: str
) -> tuple[Array, Array]:
    """Make small integers, whose sums are exact in the accumulator whatever their order."""
    random, last = np.random.default_rng(1), _LAST_TERMS
    exact_up_to = 2 ** min(SIGNIFICAND_BITS.get(accumulator, 24), 24)
    values = np.array([-2, -1, 1, 2] if 4 * k <= exact_up_to else [-1, 1], np.int8)
    lhs, rhs = (
        values[random.integers(len(values), size=shape, dtype=np.int8)]
        for shape in (lhs_shape, rhs_shape)
    )
    # The last terms are all positive, so a dropped remainder of K cannot cancel out.
    lhs[..., -last:], rhs[..., -last:, :] = abs(lhs[..., -last:]), abs(rhs[..., -last:, :])
    if k > exact_up_to:
        # Each line keeps the last terms and every nth; lines take turns, so all of K is covered.
        stride = k // (exact_up_to - last) + 1
        # An image has no lines of K, and a few rows cannot take enough turns.
        has_rows = len(lhs_shape) == len(rhs_shape) and lhs_shape[-2] >= min(stride, rhs_shape[-1])
        lines = lhs if has_rows else rhs.swapaxes(-1, -2)
        turn = np.arange(lines.shape[-2])[:, None] % stride
        lines[..., :-last] *= np.arange(k - last) % stride == turn
    return lhs, rhs


def error_bound(k: int, input_type: str, accumulator: str) -> float:
    """How far a correct kernel can be from the exact product of inputs uniform in (-1, 1).

    Terms have a deviation of 1/3, and the sum after i of them sqrt(i)/3. Each addition rounds by
    a random part of that, so the error grows as K, with a deviation of 0.1 K roundoffs. The
    worst-case bound grows as K squared, and would pass a kernel that lost precision.
    """
    roundoffs = 2.0 * k + 4
    if accumulator == "f64":
        roundoffs *= 2  # The reference is no more precise than the kernel.
    if input_type != accumulator:
        roundoffs += k**1.5 / 4  # Tensor cores truncate, so their errors share a sign.
    return float(2.0 ** -SIGNIFICAND_BITS[accumulator] * roundoffs)


def bound_after_epilogue(bound: float, product: Array, steps: int, element: str) -> float:
    """Each step rounds, and activations are approximated to a few units of f32's last place."""
    roundoff = 2.0 ** -min(SIGNIFICAND_BITS[element], 22)
    return _STEEPEST_ACTIVATION * bound + roundoff * 2 * steps * (float(abs(product).max()) + 2)


def matrix_product(lhs: Array, rhs: Array) -> Array:
    """Multiply matrices. For i32 it is modulo 2**32, from halves that f64 multiplies exactly."""
    if lhs.dtype != np.int32:
        return np.asarray(lhs @ rhs)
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
