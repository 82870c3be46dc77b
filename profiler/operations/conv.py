"""Two-dimensional convolutions."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, ClassVar, Self

import numpy as np

from ..core.arrays import Array
from ..core.errors import ProfilerError
from ..core.sizes import crossed
from ..emitters import linalg
from ..emitters.builder import Function, Tensor
from .base import SIZE_PATTERN, Operation, parse_shape
from .matmul import Matmul
from .product import ENDING_PATTERN, Product, ending_fields
from .product_cases import matrix_product
from .window import Pair, Window, image_shape, image_sizes

_PAIR = f"{SIZE_PATTERN}(?:x{SIZE_PATTERN})?"
_NAME = re.compile(
    f"(?P<layout>nhwc|nchw)_(?P<image>{SIZE_PATTERN}(?:x{SIZE_PATTERN}){{3}})"
    f"_(?P<filter>{SIZE_PATTERN}(?:x{SIZE_PATTERN}){{2}})"
    f"(?:_s(?P<s>{_PAIR}))?(?:_p(?P<p>{_PAIR}))?(?:_d(?P<d>{_PAIR}))?{ENDING_PATTERN}",
    re.ASCII,
)
TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
FCHW_TO_HWCF, HWCF_TO_FCHW = (2, 3, 1, 0), (3, 2, 0, 1)


@dataclass(frozen=True)
class Conv(Product):
    """lhs is the image and rhs the filters: HWCF for `nhwc`, FCHW for `nchw`. m counts the
    result's pixels, n the filters, and k the terms of each sum."""

    kinds = ("conv2d",)
    aliases: ClassVar = {"conv": "conv2d"}
    example = (
        "conv2d_nhwc_1x56x56x64_128x3x3_s2_p1_d1_f32: layout, image, filters by their size, "
        "stride, padding, dilation and type"
    )
    suite_keys: ClassVar = {
        **dict.fromkeys(("shape", "filter")),
        "stride": "1",
        "padding": "0",
        "dilation": "1",
        "dtype": "f32",
        "layout": "nhwc",
    }
    default_suite = "resnet"
    layouts = ("nhwc", "nchw")

    def __post_init__(self) -> None:
        window = self.window
        if not window or (window.pixels, window.depth) != (self.m, self.k):
            raise ProfilerError(
                "a conv2d is given by its name, such as conv2d_nhwc_1x56x56x64_64x3x3_s1_p1_f32, "
                "and not by M, N and K."
            )
        super().__post_init__()
        padded = window.images * prod(window.padded) * window.channels
        self.check_element_count(max(self.m * self.k, padded))

    @classmethod
    def of(cls, window: Window, filters: int, layout: str, **fields: Any) -> Self:
        return cls(
            "conv2d", window.pixels, filters, window.depth, layout=layout, window=window, **fields
        )

    @classmethod
    def from_name(cls, kind: str, rest: str) -> Self | None:
        match = _NAME.fullmatch(rest)
        if not match or match["types"].count("_") > 1:
            return None

        def pair(key: str, default: str) -> Pair:
            values = parse_shape(match[key] or default)
            return values[0], values[-1]

        filters, height, width = parse_shape(match["filter"])
        image = image_sizes(match["layout"], parse_shape(match["image"]))
        window = Window(*image, (height, width), pair("s", "1"), pair("p", "0"), pair("d", "1"))
        return cls.of(window, filters, match["layout"], **ending_fields(match, match["types"]))

    @classmethod
    def from_suite(cls, kind: str, values: Mapping[str, str]) -> Operation:
        """`shape` is the image as NxHxWxC, whatever its layout."""
        rest = "nhwc_{shape}_{filter}_s{stride}_p{padding}_d{dilation}_f32".format(**values)
        return cls.parse(f"{kind}_{rest}").with_types(values["dtype"]).with_layout(values["layout"])

    @property
    def geometry(self) -> Window:
        assert self.window
        return self.window

    @property
    def name(self) -> str:
        sizes = map(crossed, (self.lhs_shape, (self.n, *self.geometry.kernel)))
        types = self.input_type, self.result_type
        return "_".join(
            [self.kind, self.layout, *sizes, self.geometry.label, *types, *self.name_ending]
        )

    @property
    def operand_labels(self) -> tuple[str, str, str]:
        filters = "hwcf" if self.layout == "nhwc" else "fchw"
        return (
            f"{self.input_type}_{self.layout}",
            f"{self.input_type}_{filters}",
            f"{self.result_type}_{self.layout}",
        )

    @property
    def lhs_shape(self) -> tuple[int, ...]:
        window = self.geometry
        return image_shape(self.layout, window.images, window.size, window.channels)

    @property
    def rhs_shape(self) -> tuple[int, ...]:
        window = self.geometry
        if self.layout == "nhwc":
            return (*window.kernel, window.channels, self.n)
        return (self.n, window.channels, *window.kernel)

    @property
    def result_shape(self) -> tuple[int, ...]:
        return image_shape(self.layout, self.geometry.images, self.geometry.output, self.n)

    @property
    def result_dims(self) -> str:
        return "mmmn" if self.layout == "nhwc" else "mnmm"

    def as_matmul(self) -> Matmul:
        """The product of the image's patches and the filters."""
        types = self.input_type, self.result_type
        rest = self.constant_weights, self.tail
        return Matmul("matmul", self.m, self.n, self.k, 1, *types, "tt", None, *rest)

    def padded(self, function: Function, image: Tensor, layout: str) -> Tensor:
        margins = image_shape(layout, 0, self.geometry.padding, 0)
        return linalg.surround(function, image, margins, margins)

    def named_op(
        self, function: Function, lhs: Tensor, rhs: Tensor, attributes: Sequence[str] = ()
    ) -> Tensor:
        padded = self.padded(function, lhs, self.layout)
        op = "linalg.conv_2d_nhwc_hwcf" if self.layout == "nhwc" else "linalg.conv_2d_nchw_fchw"
        steps = {"dilations": self.geometry.dilation, "strides": self.geometry.stride}
        own = [f"{key} = dense<{list(pair)}> : vector<2xi64>" for key, pair in steps.items()]
        out = function.zeros(self.result_shape, self.result_type)
        return linalg.named(function, op, padded, rhs, out, [*own, *attributes])

    @property
    def reference_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        window = self.geometry
        return (window.images, *window.size, window.channels), (self.k, self.n)

    def as_stored(self, lhs: Array, rhs: Array) -> list[Array]:
        filters = rhs.reshape(*self.geometry.kernel, -1, self.n)
        if self.layout == "nchw":
            return [lhs.transpose(TO_NCHW), filters.transpose(HWCF_TO_FCHW)]
        return [lhs, filters]

    def from_stored(self, lhs: Array, rhs: Array) -> list[Array]:
        if self.layout == "nchw":
            lhs, rhs = lhs.transpose(TO_NHWC), rhs.transpose(FCHW_TO_HWCF)
        return [lhs, rhs.reshape(self.k, self.n)]

    def multiply(self, lhs: Array, rhs: Array) -> Array:
        window = self.geometry
        result = matrix_product(_patches(lhs, window), rhs)
        result = result.reshape(window.images, *window.output, -1)
        return result.transpose(TO_NCHW) if self.layout == "nchw" else result

    def numpy_rival(self) -> Callable[[], object]:
        operands = self.from_stored(*self.sample_arguments()[:2])
        return partial(self.multiply, *(np.ascontiguousarray(a, self.blas_type) for a in operands))

    @property
    def verification_bytes(self) -> int:
        return self.as_matmul().verification_bytes


def _patches(image: Array, window: Window) -> Array:
    """A row for each pixel of the result."""
    margins = [(0, 0), *((size, size) for size in window.padding), (0, 0)]
    (sh, sw), (dh, dw), (kh, kw) = window.stride, window.dilation, window.kernel
    span = ((kh - 1) * dh + 1, (kw - 1) * dw + 1)
    views = np.lib.stride_tricks.sliding_window_view(np.pad(image, margins), span, axis=(1, 2))
    return views[:, ::sh, ::sw, :, ::dh, ::dw].transpose(0, 1, 2, 4, 5, 3).reshape(-1, window.depth)
