"""The geometry of a two-dimensional convolution."""

from dataclasses import astuple, dataclass

from ..core.errors import ProfilerError

Pair = tuple[int, int]


@dataclass(frozen=True)
class Window:
    """Pairs are (height, width). `padding` is the zeros on each side."""

    images: int
    size: Pair
    channels: int
    kernel: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)

    def __post_init__(self) -> None:
        counts = (self.images, *self.size, self.channels, *self.kernel)
        if min(*counts, *self.stride, *self.dilation) < 1 or min(self.padding) < 0:
            raise ProfilerError("a convolution's sizes, stride and dilation must be positive.")
        if min(self.output) < 1:
            raise ProfilerError(
                f"a {_text(self.kernel)} filter with dilation {_text(self.dilation)} does not fit "
                f"in a padded image of {_text(self.padded)}. Use more padding or a larger image."
            )

    @property
    def padded(self) -> Pair:
        return self.size[0] + 2 * self.padding[0], self.size[1] + 2 * self.padding[1]

    @property
    def output(self) -> Pair:
        height, width = (
            (size - (kernel - 1) * dilation - 1) // stride + 1
            for size, kernel, stride, dilation in zip(
                self.padded, self.kernel, self.stride, self.dilation, strict=True
            )
        )
        return height, width

    @property
    def pixels(self) -> int:
        """Of the result, in all images."""
        return self.images * self.output[0] * self.output[1]

    @property
    def depth(self) -> int:
        """The terms of each sum."""
        return self.kernel[0] * self.kernel[1] * self.channels

    @property
    def run(self) -> int:
        """How many terms lie side by side in an NHWC image."""
        return self.channels * (self.kernel[1] if self.dilation[1] == 1 else 1)

    @property
    def label(self) -> str:
        pairs = zip("spd", astuple(self)[-3:], strict=True)
        return "_".join(f"{key}{h}" if h == w else f"{key}{h}x{w}" for key, (h, w) in pairs)


def image_shape(layout: str, images: int, size: Pair, channels: int) -> tuple[int, ...]:
    return (images, *size, channels) if layout == "nhwc" else (images, channels, *size)


def image_sizes(layout: str, shape: tuple[int, ...]) -> tuple[int, Pair, int]:
    """Images, (height, width) and channels."""
    images, height, width, channels = (
        shape if layout == "nhwc" else (shape[0], *shape[2:], shape[1])
    )
    return images, (height, width), channels


def _text(pair: Pair) -> str:
    return f"{pair[0]}x{pair[1]}"
