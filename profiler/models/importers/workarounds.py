"""Workarounds for IREE's lowerings that both the ONNX and the torch importer need."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

T = TypeVar("T")


class TensorOps(Protocol[T]):
    """The ops that an importer writes workarounds in. Margins are for a tensor's last axes."""

    def pad(self, x: T, before: Sequence[int], after: Sequence[int]) -> T: ...
    def crop(self, x: T, before: Sequence[int], after: Sequence[int]) -> T: ...


@dataclass(frozen=True)
class WindowAxis:
    """The geometry of a convolution or a pool along one axis of its image."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def after_read(self) -> int:
        """Return the end padding, less the pixels that the window never reads. IREE fails on those
        when the output has size 1."""
        if not isinstance(self.size, int):
            return self.after
        unread = self.before + self.size + self.after - self.span
        return self.after - unread if 0 < unread < self.stride else self.after


def with_margins(ops: TensorOps[T], x: T, before: Sequence[int], after: Sequence[int]) -> T:
    """Pad by the positive margins and crops by the negative ones, on which IREE's pad fails."""
    if max(*before, *after) > 0:
        x = ops.pad(x, [max(n, 0) for n in before], [max(n, 0) for n in after])
    if min(*before, *after) < 0:
        x = ops.crop(x, [max(-n, 0) for n in before], [max(-n, 0) for n in after])
    return x


def spread_image(
    ops: TensorOps[T], cells: T, axes: Sequence[WindowAxis], merged: Callable[[T], T]
) -> T:
    """Put zeros between the pixels, so that a plain convolution with flipped filters gives the
    transposed one. IREE fails on a transposed convolution that is depthwise.

    `cells` is the image with an axis of size 1 after each of its own, and `merged` joins those
    pairs. The margins in `axes` are what is cropped from the transposed convolution's result.
    """
    gaps = [n for axis in axes for n in (0, axis.stride - 1)]
    spread = merged(ops.pad(cells, [0] * len(gaps), gaps))
    before = [axis.span - 1 - axis.before for axis in axes]
    after = [axis.span - axis.stride - axis.after for axis in axes]
    return with_margins(ops, spread, before, after)


def shape_by_way_of_a_vector(old: Iterable[object], new: Iterable[object]) -> list[int] | None:
    """Return the new shape, with -1 for its dynamic size, if the tensor has to be flattened first.

    Where several dynamic axes become one, IREE takes the first to keep its size, unless all the
    other axes stay as they are.
    """
    had, wanted = ([n if isinstance(n, int) else -1 for n in shape] for shape in (old, new))
    if had.count(-1) < 2 or wanted.count(-1) != 1 or 0 in wanted:
        return None
    place = wanted.index(-1)
    before, after = wanted[:place], wanted[place + 1 :]
    return None if had[:place] == before and had[len(had) - len(after) :] == after else wanted
