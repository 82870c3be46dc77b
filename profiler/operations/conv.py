"""Convolutions: in one to three dimensions, grouped, depthwise and transposed."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, ClassVar, Self

import numpy as np

from ..core.arithmetic import ceil_div
from ..core.arrays import Array
from ..core.errors import ProfilerError
from ..core.sizes import Shape, crossed, largest
from ..emitters import linalg
from ..emitters.builder import Function, Tensor
from .base import IMAGE_AXES, Operation
from .matmul import Matmul
from .names import RANGE_PATTERN, SIZE_PATTERN, parse_shape, parse_sizes_of_name
from .product import ENDING_PATTERN, Product, ending_fields
from .product_cases import matrix_product
from .window import (
    BORDERS,
    STEPS_OF_WINDOW,
    Sliding,
    Window,
    image_shape,
    padded_image,
    steps_in_name,
    window_attributes,
    window_indices,
    window_label,
    windows_of,
)

_NAME = re.compile(
    f"(?P<layout>nhwc|nchw|nwc|ndhwc)_(?P<image>{RANGE_PATTERN}(?:x{RANGE_PATTERN}){{1,3}}"
    f"x{RANGE_PATTERN})_(?P<filter>{SIZE_PATTERN}(?:x{SIZE_PATTERN}){{1,3}}){STEPS_OF_WINDOW}"
    f"(?:_(?P<border>{'|'.join(BORDERS)}))?{ENDING_PATTERN}",
    re.ASCII,
)
TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
FCHW_TO_HWCF, HWCF_TO_FCHW = (2, 3, 1, 0), (3, 2, 0, 1)
_CHANNELS_LAST = {1: "nwc", 2: "nhwc", 3: "ndhwc"}
_PLAIN, _DEPTHWISE, _TRANSPOSED = "conv2d", "depthwise_", "_transpose"
# The reference copies out about so many elements of its windows at a time.
_MOST_PATCH_ELEMENTS = 2**24


def _rank_of(kind: str) -> int:
    return int(kind.partition("conv")[2][0])


@dataclass(frozen=True)
class Conv(Product):
    """lhs is the image and rhs the filters: HWCF, or FCHW for `nchw`, with the channels of one
    group. m counts the result's pixels, n the filters, and k the terms of each sum.

    A conv1d's window is one pixel wide, and its shapes leave that dimension out. A depthwise
    convolution's filters are HWC. `layout` is `nhwc` wherever the channels are last.
    """

    kinds = (
        *(_PLAIN, "conv1d", "depthwise_conv2d", "conv2d_transpose"),
        *("conv3d", "depthwise_conv3d", "conv1d_transpose", "conv3d_transpose"),
    )
    aliases: ClassVar = {"conv": _PLAIN, "depthwise": "depthwise_conv2d"}
    example = (
        "conv2d_nhwc_1x56x56x64_128x3x3_s2_p1_d1_f32 (layout, image, filters by their size, "
        "stride, padding, dilation and type), conv1d_nwc_1x3000x80_384x3_s1_p1_f32, "
        "conv3d_ndhwc_1x16x32x32x16_32x3x3x3_p1_f32, "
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
    default_suite = "resnet,mobilenet,whisper,vision"
    layouts = ("nhwc", "nchw")
    dynamic_fields = ("images", *IMAGE_AXES)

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
        if window.border and (self.is_depthwise or self.is_transposed):
            raise ProfilerError(f"a {self.kind} is padded with zeros; drop {window.border}.")
        super().__post_init__()

    @classmethod
    def of(cls, sliding: Sliding, filters: int, kind: str = "", **fields: Any) -> Self:
        """Make a convolution of the kind that the window implies."""
        window = sliding.window
        if not kind:
            is_linear = window.padded[1:] == window.kernel[1:] == window.stride[1:] == (1,)
            kind = f"conv{1 if is_linear and window.size[0] > 1 else window.rank}d"
            if window.is_spread:
                kind += _TRANSPOSED
            elif 1 < window.groups == window.channels == filters:
                kind = f"{_DEPTHWISE}conv{window.rank}d"
        sizes, fields = (window.pixels, filters, window.depth), {"layout": "nhwc", **fields}
        return cls(kind, *sizes, **fields, window=window, ranges=sliding.ranges)

    @classmethod
    def from_name(cls, kind: str, rest: str) -> Self | None:
        match, rank, is_depthwise = _NAME.fullmatch(rest), _rank_of(kind), _DEPTHWISE in kind
        if not match or match["layout"].replace("nchw", "nhwc") != _CHANNELS_LAST[rank]:
            return None
        layout = "nchw" if match["layout"] == "nchw" else "nhwc"
        images, *image = parse_sizes_of_name(match["image"])
        *size, channels = [*image[1:], image[0]] if layout == "nchw" else image
        if not isinstance(channels, int):
            raise ProfilerError(f"the channels of a {kind} cannot be a range.")
        filters, *kernel = (channels,) * is_depthwise + parse_shape(match["filter"])
        if (len(size), len(kernel)) != (rank, rank):
            return None
        fields: dict[str, Any] = {"size": size, "kernel": kernel, **steps_in_name(match, rank)}
        for key, values in fields.items():
            fields[key] = (*values, 0 if key in ("before", "after") else 1)[: max(rank, 2)]
        if _TRANSPOSED in kind:
            fields = _as_spread(fields)
        groups = int(match["g"] or (channels if is_depthwise else 1))
        if is_depthwise and groups != channels:
            plain = kind.removeprefix(_DEPTHWISE)
            raise ProfilerError(f"{kind} has a group for each channel. Use {plain}.")
        fields |= {"channels": channels, "groups": groups, "border": match["border"] or ""}
        ending = ending_fields(match, match["types"])
        return cls.of(Sliding.over(images, **fields), filters, kind, layout=layout, **ending)

    @classmethod
    def from_suite(cls, kind: str, values: Mapping[str, str]) -> Operation:
        """`shape` is the image with its channels last, whatever its layout."""
        rest = "{shape}_{filter}_s{stride}_p{padding}_d{dilation}".format(**values)
        groups = "" if values["groups"] == "1" else f"_g{values['groups']}"
        operation = cls.parse(f"{kind}_{_CHANNELS_LAST[_rank_of(kind)]}_{rest}{groups}_f32")
        return operation.with_types(values["dtype"]).with_layout(values["layout"] or "nhwc")

    @property
    def geometry(self) -> Window:
        assert self.window
        return self.window

    @property
    def sliding(self) -> Sliding:
        return Sliding.of(self.geometry, self)

    @property
    def images(self) -> int:
        return self.geometry.images

    @property
    def rank(self) -> int:
        return _rank_of(self.kind)

    @property
    def is_depthwise(self) -> bool:
        return _DEPTHWISE in self.kind

    @property
    def is_transposed(self) -> bool:
        return _TRANSPOSED in self.kind

    @property
    def is_plain(self) -> bool:
        """A plain convolution is one matmul of its image's patches."""
        return self.geometry.groups == 1 and not self.is_depthwise

    def at(self, sizes: Mapping[str, int]) -> Self:
        window = self.sliding.at(sizes)
        return replace(self, window=window, m=window.pixels, ranges=())

    def over(self, sliding: Sliding, filters: int) -> Self:
        """Return a plain convolution of the same types with another window."""
        shared = ("input_type", "result_type", "weight_type", "constant_weights")
        kind = f"conv{sliding.window.rank}d"
        return self.of(sliding, filters, kind, **{name: getattr(self, name) for name in shared})

    @property
    def planar(self) -> Self:
        """This does the same sums in two dimensions, as `Sliding.planar` sees them."""
        return self.over(self.sliding.planar, self.n) if self.rank == 3 else self

    @property
    def name(self) -> str:
        window, rank = self.geometry, self.rank
        stride, before, after = window.stride, window.padding, window.after
        if self.is_transposed:
            stride = window.spread
            before, after = (
                tuple(span - 1 - n for span, n in zip(window.span, side, strict=True))
                for side in (before, after)
            )
        kernel = window.kernel[:rank]
        parts = [
            self.layout if rank == 2 else _CHANNELS_LAST[rank],
            crossed(self.lhs_shape),
            crossed(kernel if self.is_depthwise else (self.n, *kernel)),
            window_label(stride[:rank], before[:rank] + after[:rank], window.dilation[:rank]),
        ]
        if window.groups > 1 and not self.is_depthwise:
            parts.append(f"g{window.groups}")
        types = filter(None, (window.border, self.input_type, self.weight_type, self.result_type))
        return "_".join([self.kind, *parts, *types, *self.name_ending])

    @property
    def operand_labels(self) -> tuple[str, str, str]:
        filters = "hwcf" if self.layout == "nhwc" else "fchw"
        return (
            f"{self.input_type}_{self.layout}",
            f"{self.rhs_type}_{filters}",
            f"{self.result_type}_{self.layout}",
        )

    @property
    def lhs_shape(self) -> Shape:
        size, channels = self.sliding.size[: self.rank], self.geometry.channels
        return image_shape(self.layout, self.size("images"), size, channels)

    @property
    def rhs_shape(self) -> Shape:
        window = self.geometry
        kernel, channels = window.kernel[: self.rank], window.channels // window.groups
        if self.layout == "nchw":
            return (self.n, channels, *kernel)
        return (*kernel, self.n) if self.is_depthwise else (*kernel, channels, self.n)

    @property
    def result_shape(self) -> Shape:
        size = self.sliding.output[: self.rank]
        return image_shape(self.layout, self.size("images"), size, self.n)

    @property
    def result_dims(self) -> str:
        return "mnmm" if self.layout == "nchw" else "m" * (1 + self.rank) + "n"

    def as_matmul(self) -> Matmul:
        """Return the product of the image's patches and the filters, with the depth of one
        group."""
        shared = ("n", "k", "input_type", "result_type", "constant_weights", "tail", "weight_type")
        fields = {name: getattr(self, name) for name in shared}
        return Matmul.sized("matmul", m=self.sliding.pixels, is_of_patches=True, **fields)

    def named_op(
        self, function: Function, lhs: Tensor, rhs: Tensor, attributes: Sequence[str] = ()
    ) -> Tensor:
        window, images, layout = self.geometry, self.size("images"), self.layout
        size, rank, axes = self.sliding.size, window.rank, "dhw"[-window.rank :]
        lhs = linalg.reshape(function, lhs, image_shape(layout, images, size, window.channels))
        image = padded_image(function, lhs, window, layout)
        shape = image_shape(layout, images, self.sliding.output, self.n)
        if self.is_depthwise:
            op = f"linalg.depthwise_conv_{rank}d_n{axes}c_{axes}c"
        elif layout == "nchw":
            op = "linalg.conv_2d_nchw_fchw"
        else:
            op = f"linalg.conv_{rank}d_n{axes}c_{axes}cf"
            rhs = linalg.reshape(function, rhs, (*window.kernel, *self.rhs_shape[-2:]))
        if not self.is_plain and not self.is_depthwise:
            op, groups = "linalg.conv_2d_nhwgc_gfhwc", window.groups
            image = linalg.reshape(function, image, (*image.shape[:-1], groups, rhs.shape[-2]))
            rhs = linalg.reshape(function, rhs, (*rhs.shape[:-1], groups, self.n // groups))
            rhs = linalg.transpose(function, rhs, (rank + 1, rank + 2, *range(rank + 1)))
            shape = (*shape[:-1], groups, self.n // groups)
        out, own = function.zeros(shape, self.result_type), window_attributes(window)
        if len(shape) > 5:  # linalg has no name for groups in three dimensions.
            pixels, taps, read = window_indices(window)
            dims = ["n", *read, "g", "c"], f"gf{taps}c", f"n{pixels}gf"
            loops = f"n{pixels}gf{taps}c"
            product = linalg.contraction(function, loops, dims, (image, rhs, out), attributes)
        else:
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
        filters = rhs.reshape(self.k, groups, -1).swapaxes(0, 1)

        def of_rows(windows: Array) -> Array:
            patches = windows.reshape(-1, prod(window.kernel), groups, window.channels // groups)
            by_group = patches.transpose(2, 0, 1, 3).reshape(groups, -1, self.k)
            sums = matrix_product(by_group, filters).swapaxes(0, 1)
            return sums.reshape(*windows.shape[: 1 + self.rank], -1)

        count = min(window.output[0], ceil_div(self.m * self.k * groups, _MOST_PATCH_ELEMENTS))
        parts = list(map(of_rows, np.array_split(windows_of(lhs, window), count, 1)))
        result = np.concatenate(parts, 1) if parts[1:] else parts[0]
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
        patches = min(self.m * self.k * self.geometry.groups, _MOST_PATCH_ELEMENTS)
        return super().verification_bytes + 16 * patches

    def as_in_models(self) -> Operation:
        kind = self.of(self.sliding, self.n).kind if self.geometry.is_spread else self.kind
        return replace(self.plain(), kind=kind, layout="nhwc")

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
    return fields | margins | {"spread": fields["stride"], "stride": (1,) * len(spans)}
