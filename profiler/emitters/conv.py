"""Convolutions: as the named op, and as a product that any recipe can compute."""

from dataclasses import replace

from ..core.config import Dispatch
from ..core.operation import Operation
from ..core.target import Target
from ..core.window import Window, image_shape
from . import linalg
from .builder import Function, Tensor
from .operands import Operands, Recipe

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
_FCHW_TO_HWCF = (2, 3, 1, 0)


def named(function: Function, operation: Operation, image: Tensor, filters: Tensor) -> Tensor:
    """As a user would write it."""
    window = operation.window
    assert window
    padded = _padded(function, image, window, operation.layout)
    op = "linalg.conv_2d_nhwc_hwcf" if operation.layout == "nhwc" else "linalg.conv_2d_nchw_fchw"
    steps = {"dilations": window.dilation, "strides": window.stride}
    attributes = [f"{key} = dense<{list(pair)}> : vector<2xi64>" for key, pair in steps.items()]
    out = function.zeros(operation.result_shape, operation.result_type)
    return linalg.named(function, op, padded, filters, out, attributes)


def by_product(
    recipe: Recipe, function: Function, dispatch: Dispatch, target: Target, given: Operands
) -> Tensor:
    """Work in NHWC. Between one NCHW convolution and the next, the transposes cancel."""
    operation, window = dispatch.operation, dispatch.operation.window
    assert window
    matmul, is_nchw = operation.as_matmul(), operation.layout == "nchw"

    def channels_last(tensor: Tensor) -> Tensor:
        moves = is_nchw and len(tensor.shape) == 4
        return linalg.transpose(function, tensor, TO_NHWC) if moves else tensor

    lhs, rhs = _padded(function, channels_last(given.lhs), window, "nhwc"), given.rhs
    if is_nchw:
        rhs = linalg.transpose(function.weights, rhs, _FCHW_TO_HWCF)
    rhs = linalg.reshape(function.weights, rhs, matmul.rhs_shape)
    fused = tuple(
        linalg.reshape(function, channels_last(tensor), matmul.shape_along(dims))
        for tensor, dims in zip(given.fused, given.tail.operands, strict=True)
    )
    if dispatch.config.recipe != "direct":
        lhs, dispatch = _patches(function, lhs, window), replace(dispatch, operation=matmul)
    product = recipe(function, dispatch, target, Operands(lhs, rhs, given.tail, fused))
    if dispatch.config.recipe not in ("direct", "blocked"):
        # A reshape that IREE fuses into an annotated op changes its loops.
        product = linalg.keep_apart(function, product)
    result = linalg.reshape(function, product, (window.images, *window.output, operation.n))
    return linalg.transpose(function, result, TO_NCHW) if is_nchw else result


def _padded(function: Function, image: Tensor, window: Window, layout: str) -> Tensor:
    margins = image_shape(layout, 0, window.padding, 0)
    return linalg.surround(function, image, margins, margins)


def _patches(function: Function, image: Tensor, window: Window) -> Tensor:
    """A row for each pixel of the result, with all that its window covers."""
    if (window.kernel, window.stride) == ((1, 1), (1, 1)):
        patches = image
    else:
        shape = (window.images, *window.output, *window.kernel, window.channels)
        (sh, sw), (dh, dw) = window.stride, window.dilation
        reads = f"n, h * {sh} + r * {dh}, w * {sw} + s * {dw}, c"
        patches = linalg.gather(function, image, shape, "n, h, w, r, s, c", reads)
    apart = linalg.keep_apart(function, patches)
    return linalg.reshape(function, apart, (window.pixels, window.depth))
