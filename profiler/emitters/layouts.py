"""Where the elements of a tensor lie in a flat buffer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

from ..core.sizes import Shape, Size, count_of, is_at_most, quotient

Factor = tuple[Size, Size]
"""A size, and the stride between its steps. A stride of 0 is a broadcast."""
Axis = tuple[Factor, ...]
"""An index is split among these as a number is among its digits, the outermost first."""


def coalesced(factors: Iterable[Factor]) -> Axis:
    """Write an axis in as few factors as there can be."""
    joined: list[Factor] = []
    for size, stride in factors:
        if size == 1:
            continue
        if joined and joined[-1][1] == size * stride:
            size = joined.pop()[0] * size
        joined.append((size, stride))
    return tuple(joined)


def dense_strides(shape: Sequence[Size]) -> list[Size]:
    return [count_of(shape[axis + 1 :]) for axis in range(len(shape))]


@dataclass(frozen=True)
class Layout:
    """Reshapes, transposes, broadcasts and slices each have a layout, and a chain of them may."""

    axes: tuple[Axis, ...]
    offset: Size = 0

    @classmethod
    def of(cls, axes: Iterable[Iterable[Factor]], offset: Size = 0) -> "Layout":
        return cls(tuple(map(coalesced, axes)), offset)

    @classmethod
    def dense(cls, shape: Sequence[Size]) -> "Layout":
        return cls.of([factor] for factor in zip(shape, dense_strides(shape), strict=True))

    @property
    def shape(self) -> Shape:
        return tuple(count_of(size for size, _ in axis) for axis in self.axes)

    @property
    def flat(self) -> Axis:
        return coalesced(chain(*self.axes))

    @property
    def is_dense(self) -> bool:
        return self.offset == 0 and [stride for _, stride in self.flat] in ([], [1])

    def is_contiguous_along(self, axis: int) -> bool:
        return Layout((self.axes[axis],)).is_dense

    def varies_along(self, axis: int) -> bool:
        return any(stride != 0 for _, stride in self.axes[axis])

    @property
    def is_broadcast(self) -> bool:
        return any(stride == 0 for _, stride in self.flat)

    def grouped(self, groups: Iterable[Iterable[int]]) -> "Layout":
        """Merge each group of axes into one. Axes that no group has stay at index 0."""
        return Layout.of((chain(*(self.axes[a] for a in group)) for group in groups), self.offset)

    def storage_order(self, count: Size) -> list[int] | None:
        """List the factors of `flat` that are stored, outermost first. Return None unless they
        cover just the `count` elements of a buffer."""
        flat, order = self.flat, list[int]()
        waiting = [place for place, (_, stride) in enumerate(flat) if stride != 0]
        covered: Size = 1
        while following := [place for place in waiting if flat[place][1] == covered]:
            order.insert(0, following[0])
            waiting.remove(following[0])
            covered = covered * flat[following[0]][0]
        return order if not waiting and covered == count and self.offset == 0 else None

    def inverse(self) -> "Layout":
        """For a permutation, return where the buffer's elements lie in the dense tensor."""
        flat, order = self.flat, self.storage_order(count_of(self.shape))
        assert order is not None
        strides = dense_strides([size for size, _ in flat])
        return Layout.of([[(flat[place][0], strides[place]) for place in order]])

    def through(self, inner: "Layout") -> "Layout | None":
        """Compose two views: this one's buffer is the tensor that `inner` lays out. Return None
        where a factor does not line up with those of `inner`."""
        if inner.is_dense:
            return self
        digits = _Digits(inner.flat)
        offset = digits.of_offset(self.offset)
        axes = [[digits.of_factor(*factor) for factor in axis] for axis in self.axes]
        parts = [[part for part in axis if part is not None] for axis in axes]
        if offset is None or parts != axes or digits.may_carry:
            return None
        return Layout.of((chain(*axis) for axis in parts), inner.offset + offset)


class _Digits:
    """This splits a dense tensor's flat indices among factors, and tracks each digit's highest."""

    def __init__(self, factors: Axis) -> None:
        self._factors, self._places = factors, dense_strides([size for size, _ in factors])
        self._reach: list[Size] = [0] * len(factors)

    @property
    def may_carry(self) -> bool:
        pairs = zip(self._reach[1:], self._factors[1:], strict=True)
        return not all(is_at_most(reach, size - 1) for reach, (size, _) in pairs)

    def of_offset(self, rest: Size) -> Size | None:
        total: Size = 0
        for digit, (size, stride) in reversed(list(enumerate(self._factors))):
            value: Size
            if not digit or is_at_most(rest, size - 1):
                rest, value = 0, rest
            elif isinstance(rest, int) and isinstance(size, int):
                rest, value = divmod(rest, size)
            elif (whole := quotient(rest, size)) is not None:
                rest, value = whole, 0
            else:
                return None
            self._reach[digit] += value
            total += value * stride
        return total

    def of_factor(self, size: Size, stride: Size) -> list[Factor] | None:
        if stride == 0:
            return [(size, 0)]
        parts: list[Factor] = []
        while size != 1:
            steps = ((digit, quotient(stride, place)) for digit, place in enumerate(self._places))
            digit, step = next((digit, step) for digit, step in steps if step is not None)
            extent, inner_stride = self._factors[digit]
            fits = not digit or is_at_most(step * (size - 1), extent - 1)
            taken = size if fits else quotient(extent, step)
            rest = None if taken is None or taken == 1 else quotient(size, taken)
            if taken is None or rest is None:
                return None
            parts.insert(0, (taken, step * inner_stride))
            self._reach[digit] += step * (taken - 1)
            size, stride = rest, stride * taken
        return parts
