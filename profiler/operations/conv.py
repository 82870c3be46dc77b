"""Convolutions: in two dimensions or one, grouped, depthwise and transposed."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, ClassVar, Self

import numpy as np

from ..core.arrays import Array
from ..core.errors import ProfilerError
from ..core.sizes import Polynomial, Shape, Size, crossed, highest, largest
from ..emitters import linalg
from ..emitters.builder import Function, Tensor
from .base import RANGE_PATTERN, SIZE_PATTERN, Operation, parse_shape, parse_sizes_of_name
from .matmul import Matmul
from .product import ENDING_PATTERN, Product, ending_fields
from .product_cases import matrix_product
from .window import (
    STEPS_OF_WINDOW,
    Pair,
    Window,
    image_shape,
    padded_image,
    steps_in_name,
    window_attributes,
    window_label,
    windows_of,
)

_NAME = re.compile(
    f"(?P<layout>nhwc|nchw|nwc)_(?P<image>{RANGE_PATTERN}(?:x{SIZE_PATTERN}){{2,3}})"
    f"_(?P<filter>{SIZE_PATTERN}(?:x{SIZE_PATTERN}){{1,2}}){STEPS_OF_WINDOW}{ENDING_PATTERN}",
    re.ASCII,
)
TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
FCHW_TO_HWCF, HWCF_TO_FCHW = (2, 3, 1, 0), (3, 2, 0, 1)
_PLAIN, _LINEAR, _DEPTHWISE, _TRANSPOSED = (
    "conv2d",
    "conv1d",
    "depthwise_conv2d",
    "conv2d_transpose",
)


@dataclass(frozen=True)
class Conv(Product):
    """lhs is the image and rhs the filters: HWCF, or FCHW for `nchw`, with the channels of one
    group. m counts the result's pixels, n the filters, and k the terms of each sum.

    A conv1d's window is one pixel wide, and its shapes leave that dimension out. A depthwise
    convolution's filters are HWC.
    """

    kinds = (_PLAIN, _LINEAR, _DEPTHWISE, _TRANSPOSED)
    aliases: ClassVar = {"conv": _PLAIN, "depthwise": _DEPTHWISE}
    example = (
        "conv2d_nhwc_1x56x56x64_128x3x3_s2_p1_d1_f32 (layout, image, filters by their size, "
        "stride, padding, dilation and type), conv1d_nwc_1x3000x80_384x3_s1_p1_f32, "
        "depthwise_conv2d_nhwc_1x56x56x144_3x3_s1_p1_f32 or "
        "conv2d_transpose_nhwc_1x28x28x64_32x4x4_s2_p1_f32"
    )
    suite_keys: ClassVar = {
        **dict.fromkeys(("shape", "filter")),
        "stride": "1",
        "padding": "0",
        "dilation": "1",
        "groups": "1",
        "dtype": "f32",
        "layout": "",
    }
    default_suite = "resnet,mobilenet,whisper"
    layouts = ("nhwc", "nchw")
    dynamic_fields = ("images",)

    def __post_init__(self) -> None:
        window = self.window
        if not window or (window.pixels, window.depth) != (self.m, self.k):
            raise ProfilerError(
                "a conv2d is given by its name, such as conv2d_nhwc_1x56x56x64_64x3x3_s1_p1_f32, "
                "and not by M, N and K."
            )
        if self.n % window.groups:
            raise ProfilerError(f"{self.n} filters do not make {window.groups} groups.")
        if self.layout == "nchw" and (self.kind != _PLAIN or window.groups > 1):
            raise ProfilerError(f"this {self.kind} has its channels last; it cannot be nchw.")
        super().__post_init__()
        padded = window.images * prod(window.padded) * window.channels
        self.check_element_count(max(self.m * self.k * window.groups, padded))

    @classmethod
    def of(
        cls, window: Window, filters: int, images: Size = 0, kind: str = "", **fields: Any
    ) -> Self:
        """Make a convolution of the kind that the window implies. `images` may be a range."""
        if not kind:
            is_linear = window.padded[1] == window.kernel[1] == window.stride[1] == 1
            kind = _LINEAR if is_linear and window.size[0] > 1 else _PLAIN
            kind = _DEPTHWISE if 1 < window.groups == window.channels == filters else kind
            kind = _TRANSPOSED if window.spread != (1, 1) else kind
        ranges = (("images", images),) if isinstance(images, Polynomial) else ()
        sizes = window.pixels, filters, window.depth
        return cls(kind, *sizes, **{"layout": "nhwc", **fields}, window=window, ranges=ranges)

    @classmethod
    def from_name(cls, kind: str, rest: str) -> Self | None:
        match, rank = _NAME.fullmatch(rest), 1 if kind == _LINEAR else 2
        if not match or (match["layout"] == "nwc") != (rank == 1):
            return None
        layout, (images, *image) = match["layout"], parse_sizes_of_name(match["image"])
        *size, channels = largest([*image[1:], image[0]] if layout == "nchw" else image)
        filters, *kernel = (channels,) * (kind == _DEPTHWISE) + parse_shape(match["filter"])
        if (len(size), len(kernel)) != (rank, rank):
            return None
        fields: dict[str, Any] = {"size": size, "kernel": kernel, **steps_in_name(match, rank)}
        for key, values in fields.items():
            fields[key] = (*values, 0 if key in ("before", "after") else 1)[:2]
        if kind == _TRANSPOSED:
            fields = _as_spread(fields)
        groups = int(match["g"] or (channels if kind == _DEPTHWISE else 1))
        if kind == _DEPTHWISE and groups != channels:
            raise ProfilerError(f"{_DEPTHWISE} has a group for each channel. Use {_PLAIN}.")
        window = Window.between(images=highest(images), channels=channels, groups=groups, **fields)
        ending = ending_fields(match, match["types"])
        return cls.of(window, filters, images, kind, layout=layout.replace("nwc", "nhwc"), **ending)

    @classmethod
    def from_suite(cls, kind: str, values: Mapping[str, str]) -> Operation:
        """`shape` is the image with its channels last, whatever its layout."""
        rest = "{shape}_{filter}_s{stride}_p{padding}_d{dilation}".format(**values)
        groups = "" if values["groups"] == "1" else f"_g{values['groups']}"
        operation = cls.parse(f"{kind}_{'nwc' if kind == _LINEAR else 'nhwc'}_{rest}{groups}_f32")
        return operation.with_types(values["dtype"]).with_layout(values["layout"] or "nhwc")

    @property
    def geometry(self) -> Window:
        assert self.window
        return self.window

    @property
    def images(self) -> int:
        return self.geometry.images

    @property
    def is_depthwise(self) -> bool:
        return self.kind == _DEPTHWISE

    @property
    def is_plain(self) -> bool:
        """A plain convolution is one matmul of its image's patches."""
        return self.geometry.groups == 1 and not self.is_depthwise

    def at(self, sizes: Mapping[str, int]) -> Self:
        window = replace(self.geometry, images=sizes.get("images", self.images))
        return replace(self, window=window, m=window.pixels, ranges=())

    @property
    def name(self) -> str:
        window, rank = self.geometry, 1 if self.kind == _LINEAR else 2
        stride, before, after = window.stride, window.padding, window.after
        if self.kind == _TRANSPOSED:
            stride = window.spread
            before, after = (
                (window.span[0] - 1 - p[0], window.span[1] - 1 - p[1]) for p in (before, after)
            )
        kernel = window.kernel[:rank]
        parts = [
            self.layout if rank == 2 else "nwc",
            crossed(self.lhs_shape),
            crossed(kernel if self.is_depthwise else (self.n, *kernel)),
            window_label(stride[:rank], before[:rank] + after[:rank], window.dilation[:rank]),
        ]
        if window.groups > 1 and not self.is_depthwise:
            parts.append(f"g{window.groups}")
        types = filter(None, (self.input_type, self.weight_type, self.result_type))
        return "_".join([self.kind, *parts, *types, *self.name_ending])

    @property
    def operand_labels(self) -> tuple[str, str, str]:
        filters = "hwcf" if self.layout == "nhwc" else "fchw"
        return (
            f"{self.input_type}_{self.layout}",
            f"{self.rhs_type}_{filters}",
            f"{self.result_type}_{self.layout}",
        )

    def _spatial(self, pair: Pair) -> tuple[int, ...]:
        return pair[:1] if self.kind == _LINEAR else pair

    @property
    def lhs_shape(self) -> Shape:
        size, channels = self._spatial(self.geometry.size), self.geometry.channels
        return image_shape(self.layout, self.size("images"), size, channels)

    @property
    def rhs_shape(self) -> Shape:
        window = self.geometry
        kernel, channels = self._spatial(window.kernel), window.channels // window.groups
        if self.layout == "nchw":
            return (self.n, channels, *kernel)
        return (*kernel, self.n) if self.is_depthwise else (*kernel, channels, self.n)

    @property
    def result_shape(self) -> Shape:
        size = self._spatial(self.geometry.output)
        return image_shape(self.layout, self.size("images"), size, self.n)

    @property
    def result_dims(self) -> str:
        return "mnmm" if self.layout == "nchw" else "mmn" if self.kind == _LINEAR else "mmmn"

    def as_matmul(self) -> Matmul:
        """Return the product of the image's patches and the filters, with the depth of one
        group."""
        shared = ("n", "k", "input_type", "result_type", "constant_weights", "tail", "weight_type")
        rows = self.size("images") * prod(self.geometry.output)
        return Matmul.sized("matmul", m=rows, **{name: getattr(self, name) for name in shared})

    def named_op(
        self, function: Function, lhs: Tensor, rhs: Tensor, attributes: Sequence[str] = ()
    ) -> Tensor:
        window, images, layout = self.geometry, self.size("images"), self.layout
        lhs = linalg.reshape(
            function, lhs, image_shape(layout, images, window.size, window.channels)
        )
        image = padded_image(function, lhs, window, layout)
        shape = image_shape(layout, images, window.output, self.n)
        if self.is_depthwise:
            op = "linalg.depthwise_conv_2d_nhwc_hwc"
        elif layout == "nchw":
            op = "linalg.conv_2d_nchw_fchw"
        else:
            op = "linalg.conv_2d_nhwc_hwcf"
            rhs = linalg.reshape(function, rhs, (*window.kernel, *self.rhs_shape[-2:]))
        if not self.is_plain and not self.is_depthwise:
            op, groups = "linalg.conv_2d_nhwgc_gfhwc", window.groups
            image = linalg.reshape(function, image, (*image.shape[:3], groups, rhs.shape[2]))
            rhs = linalg.reshape(function, rhs, (*rhs.shape[:3], groups, self.n // groups))
            rhs = linalg.transpose(function, rhs, (3, 4, 0, 1, 2))
            shape = (*shape[:3], groups, self.n // groups)
        out, own = function.zeros(shape, self.result_type), window_attributes(window)
        product = linalg.named(function, op, image, rhs, out, [*own, *attributes])
        return linalg.reshape(function, product, self.result_shape)

    @property
    def reference_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        window = self.geometry
        return (window.images, *window.size, window.channels), (self.k, self.n)

    def as_stored(self, lhs: Array, rhs: Array) -> list[Array]:
        if self.layout == "nchw":
            filters = rhs.reshape(*self.geometry.kernel, -1, self.n)
            return [lhs.transpose(TO_NCHW), filters.transpose(HWCF_TO_FCHW)]
        return [lhs.reshape(largest(self.lhs_shape)), rhs.reshape(largest(self.rhs_shape))]

    def from_stored(self, lhs: Array, rhs: Array) -> list[Array]:
        if self.layout == "nchw":
            lhs, rhs = lhs.transpose(TO_NHWC), rhs.transpose(FCHW_TO_HWCF)
        return [lhs.reshape(self.reference_shapes[0]), rhs.reshape(self.k, self.n)]

    def multiply(self, lhs: Array, rhs: Array) -> Array:
        window, groups = self.geometry, self.geometry.groups
        patches = windows_of(lhs, window).reshape(self.m, prod(window.kernel), groups, -1)
        by_group = patches.transpose(2, 0, 1, 3).reshape(groups, self.m, self.k)
        sums = matrix_product(by_group, rhs.reshape(self.k, groups, -1).swapaxes(0, 1))
        result = sums.swapaxes(0, 1).reshape(window.images, *self._spatial(window.output), -1)
        return result.transpose(TO_NCHW) if self.layout == "nchw" else result

    def numpy_rival(self) -> Callable[[], object]:
        operands = self.from_stored(*self.sample_arguments()[:2])
        return partial(self.multiply, *(np.ascontiguousarray(a, self.blas_type) for a in operands))

    @property
    def flops(self) -> int:
        """Products with the zeros between a transposed convolution's pixels do not count."""
        return super().flops // prod(self.geometry.spread)

    @property
    def verification_bytes(self) -> int:
        return super().verification_bytes + 16 * self.m * self.k * self.geometry.groups

    def as_in_models(self) -> Operation:
        return self.plain().with_layout("nhwc")

    @property
    def family(self) -> Hashable:
        window = self.geometry
        return super().family, self.kind, window.kernel, window.stride, window.groups > 1


def _as_spread(fields: dict[str, Any]) -> dict[str, Any]:
    """A transposed convolution's padding is what is cropped from its result."""
    spans = [
        (size - 1) * gap for size, gap in zip(fields["kernel"], fields["dilation"], strict=True)
    ]
    margins = {
        side: [span - crop for span, crop in zip(spans, fields[side], strict=True)]
        for side in ("before", "after")
    }
    return fields | margins | {"spread": fields["stride"], "stride": (1, 1)}
