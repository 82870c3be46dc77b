"""Reading a linalg op as one of our operations."""

import itertools
from dataclasses import dataclass
from math import prod
from typing import Any

from iree.compiler.dialects import linalg

from ...core.errors import ProfilerError
from ...operations.conv import Conv
from ...operations.matmul import Matmul
from ...operations.product import TYPE_PAIRS, Product
from ...operations.window import Pair, Window, image_shape, image_sizes
from ..bindings import element_of, name_of_producer, producer, static_shape
from ..indexing import WIDENINGS, Access, accesses, body_of, is_zero, source_of

_ARITHMETIC = {"arith.mulf", "arith.addf", "arith.muli", "arith.addi", "linalg.yield", *WIDENINGS}
# Each one's layout, and the order that turns its filters into that layout's.
_CONVOLUTIONS = {
    "linalg.conv_2d_nhwc_hwcf": ("nhwc", (0, 1, 2, 3)),
    "linalg.conv_2d_nhwc_fhwc": ("nhwc", (1, 2, 3, 0)),
    "linalg.conv_2d_nchw_fchw": ("nchw", (0, 1, 2, 3)),
}


@dataclass(frozen=True)
class Source:
    """A value that becomes an operand once it is transposed by `order`, and reshaped."""

    value: Any
    order: tuple[int, ...] = ()


@dataclass(frozen=True)
class ProductMatch:
    operation: Product
    lhs: Source
    rhs: Source


def family_of(op: Any) -> str:
    """`matmul`, `bmm`, `conv` or `other` for an op that multiplies and sums, else empty."""
    name = op.name.removeprefix("linalg.")
    if name.startswith("iree_linalg_ext.") and name.endswith("attention"):
        return "other"
    if name == op.name or not len(op.regions):
        return ""
    if "conv" in name:
        return "conv"
    if "mmt4d" in name or name.startswith("quantized"):
        return "other"
    if linalg.isa_contraction_op(op):
        return "bmm" if len(linalg.infer_contraction_dimensions(op).batch) else "matmul"
    multiplies = any(inner.name in ("arith.mulf", "arith.muli") for inner in body_of(op))
    return "conv" if name == "generic" and multiplies and linalg.isa_convolution_op(op) else ""


def products_of(op: Any, family: str) -> list[ProductMatch]:
    """Its matches: through the ops that only prepare its operands, and as it is written.

    Raises a `ProfilerError` that says why there is none.
    """
    if family == "other" or (family == "conv" and op.name not in _CONVOLUTIONS):
        grouped = "depthwise" in op.name or "ngc" in op.name or "nhwgc" in op.name
        raise ProfilerError(f"there is no recipe for {'grouped convolutions' if grouped else 'it'}")
    if len(op.results) != 1 or any(static_shape(value) is None for value in op.operands):
        raise ProfilerError("its shapes are not static; --dim gives the inputs their sizes")
    if not {inner.name for inner in body_of(op)} <= _ARITHMETIC:
        raise ProfilerError("it does not just multiply signed numbers and add them")
    if family == "conv":
        return _convolutions(op)
    found = accesses(op)
    if not found:
        raise ProfilerError("its indices are not plain loops")
    lhs, rhs, out = found
    products, reason = [], None
    looks = [(source_of(x, through_widening=True), source_of(x), x) for x in (lhs, rhs)]
    for left, right in itertools.product(*looks):
        try:
            products.append(_contraction(left, right, out))
        except ProfilerError as error:
            reason = error
    if reason and not products:
        raise reason
    # Looking through a transpose is no gain if it has to be made again.
    direct = [each for each in products if not each.lhs.order and not each.rhs.order]
    return list(dict.fromkeys(direct or products))


def _types(lhs: Any, rhs: Any, out: Any) -> tuple[str, str]:
    left, right, result = map(element_of, (lhs, rhs, out))
    if left != right or (left, result) not in TYPE_PAIRS.values():
        raise ProfilerError(f"there is no recipe for {left} × {right} → {result}")
    return left, result


def _contraction(lhs: Access, rhs: Access, out: Access) -> ProductMatch:
    sizes = {
        loop: size
        for access in (lhs, rhs, out)
        for loop, size in zip(access.loops, static_shape(access.value) or (), strict=True)
    }
    batch = [loop for loop in out.order if loop in lhs.order and loop in rhs.order]
    m, n = ([i for i in out.order if i in x.order and i not in batch] for x in (lhs, rhs))
    if m and n and out.order == batch + n + m:
        lhs, rhs, m, n = rhs, lhs, n, m
    k = [loop for loop in lhs.order if loop not in out.order]
    if out.order != batch + m + n or set(k) != set(rhs.order) - set(out.order):
        raise ProfilerError("its loops do not group into batch, M, N and K")

    def arranged(access: Access, rows: list[int], columns: list[int]) -> tuple[str, Source]:
        for letter, order in (("t", batch + rows + columns), ("n", batch + columns + rows)):
            if access.order == order:
                return letter, Source(access.value)
        units = [dim for dim, loop in enumerate(access.loops) if loop is None]
        moved = [access.loops.index(loop) for loop in batch + rows + columns]
        return "t", Source(access.value, (*units, *moved))

    (left, first), (right, second) = arranged(lhs, m, k), arranged(rhs, k, n)
    rows, columns, depth, count = (prod(sizes[loop] for loop in g) for g in (m, n, k, batch))
    types = _types(lhs.value, rhs.value, out.value)
    kind = "batch_matmul" if batch else "matmul"
    return ProductMatch(
        Matmul(kind, rows, columns, depth, count, *types, left + right), first, second
    )


def _convolutions(op: Any) -> list[ProductMatch]:
    layout, order = _CONVOLUTIONS[op.name]
    padded, filters, out = op.operands
    shape = [(static_shape(filters) or ())[dim] for dim in order]
    count, kernel = (shape[3], shape[:2]) if layout == "nhwc" else (shape[0], shape[2:])
    stride, dilation = _pair(op, "strides"), _pair(op, "dilations")
    input_type, result_type = _types(padded, filters, out)
    products = []
    for image, padding in dict.fromkeys([_unpadded(padded, layout), (padded, (0, 0))]):
        sizes = image_sizes(layout, static_shape(image) or ())
        window = Window(*sizes, (kernel[0], kernel[1]), stride, padding, dilation)
        operation = Conv.of(window, count, layout, input_type=input_type, result_type=result_type)
        if operation.result_shape != static_shape(out):
            raise ProfilerError("it covers only a part of its image")
        products.append(ProductMatch(operation, Source(image), Source(filters, order)))
    return products


def _pair(op: Any, name: str) -> Pair:
    height, width = op.attributes.get(name, (1, 1))
    return height, width


def _unpadded(image: Any, layout: str) -> tuple[Any, Pair]:
    """The image before it was given equal margins of zeros, if it was."""
    if name_of_producer(image) == "tensor.pad":
        pad = producer(image)
        low, high = (tuple(pad.attributes[name]) for name in ("static_low", "static_high"))
        margins = image_sizes(layout, low)[1]
        is_even = low == high == image_shape(layout, 0, margins, 0) and min(low) >= 0
        if is_even and static_shape(pad.operands[0]) and is_zero(body_of(pad)[-1].operands[0]):
            return pad.operands[0], margins
    return image, (0, 0)
