"""What the recipes for products share: a convolution is a matmul of its image's patches."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import ClassVar

from ..core.target import Target
from ..emitters import linalg
from ..emitters.builder import Function, Tensor
from ..emitters.epilogue import Operands, after
from ..emitters.spec import SpecRule, matched_loops
from ..operations.base import MAX_OPERAND_ELEMENTS
from ..operations.conv import FCHW_TO_HWCF, TO_NCHW, TO_NHWC, Conv
from ..operations.matmul import Matmul
from ..operations.product import Product
from ..operations.window import Sliding, padded_image, window_indices
from .base import Recipe
from .config import Dispatch


class ProductRecipe(Recipe[Product]):
    operation_type = Product
    ends_in_own_dispatch: ClassVar[bool] = False
    """If so, `multiply` ends in a dispatch of explicit loops, which no reshape can disturb."""

    takes_narrow_weights: ClassVar[bool] = False

    takes_tf32: ClassVar[bool] = False

    def supports(self, operation: Product, target: Target) -> bool:
        if operation.input_type == "tf32" and not self.takes_tf32:
            return False
        is_one_matmul = not isinstance(operation, Conv) or (
            operation.is_plain and operation.m * operation.k <= MAX_OPERAND_ELEMENTS
        )
        return is_one_matmul and (self.takes_narrow_weights or not operation.weight_type)

    @abstractmethod
    def multiply(
        self, function: Function, dispatch: Dispatch[Matmul], target: Target, given: Operands
    ) -> Tensor:
        """Emit the product, with its epilogue."""

    def emit(
        self, function: Function, dispatch: Dispatch[Product], target: Target, given: Operands
    ) -> list[Tensor]:
        operation, config = dispatch.operation, dispatch.config
        if isinstance(operation, Matmul):
            return [self.multiply(function, Dispatch(operation, config), target, given)]
        assert isinstance(operation, Conv)

        def convolve(given: Operands) -> Tensor:
            matmul, patches = Dispatch(operation.as_matmul(), config), given.lhs
            if copies_patches(operation):
                patches = _patches(function, patches, operation.sliding)
            if copies_patches(operation) or not self.ends_in_own_dispatch:
                patches = linalg.keep_apart(function, patches)
            if not given.joined:
                patches = linalg.reshape(function, patches, matmul.operation.lhs_shape)
            tensors = patches, given.rhs
            product = self.multiply(function, matmul, target, replace(given, tensors=tensors))
            # A reshape that IREE fuses into an annotated op changes its loops.
            return product if self.ends_in_own_dispatch else linalg.keep_apart(function, product)

        return [in_nhwc(function, operation, given, convolve)]


class LinalgRecipe(ProductRecipe):
    """Such a recipe leaves it to IREE to fuse the epilogue."""

    @abstractmethod
    def product(
        self,
        function: Function,
        dispatch: Dispatch[Matmul],
        target: Target,
        lhs: Tensor,
        rhs: Tensor,
    ) -> Tensor: ...

    def multiply(
        self, function: Function, dispatch: Dispatch[Matmul], target: Target, given: Operands
    ) -> Tensor:
        product = self.product(function, dispatch, target, given.lhs, given.rhs)
        return after(function, product, dispatch.operation.result_dims, given)


def as_matmul(operation: Product) -> Matmul:
    matmul = operation.as_matmul()
    assert isinstance(matmul, Matmul)
    return matmul


def spec_rule_for(dispatch: Dispatch[Product], info: Callable[[str], str]) -> SpecRule | None:
    """`info` gives the attribute for the loops that IREE keeps, or nothing."""
    operation = dispatch.operation
    sizes = {"b": operation.batch, "m": operation.m, "n": operation.n, "k": operation.k}
    loops = matched_loops(sizes)
    if not isinstance(operation, Matmul) or dispatch.config.slices > 1:
        return None
    if "k" not in loops or not {"m", "n"} & set(loops) or not (text := info(loops)):
        return None
    types = operation.input_type, operation.result_type
    return SpecRule(operation.plain().name, sizes, operation.operand_dims, *types, text)


def in_nhwc(
    function: Function, operation: Conv, given: Operands, convolve: Callable[[Operands], Tensor]
) -> Tensor:
    """`convolve` gets an NHWC image, and the rest in the shapes of the matmul.

    Between one NCHW convolution and the next, the transposes cancel.
    """
    matmul, window, is_nchw = operation.as_matmul(), operation.geometry, operation.layout == "nchw"

    def channels_last(tensor: Tensor) -> Tensor:
        moves = is_nchw and len(tensor.shape) == 4
        return linalg.transpose(function, tensor, TO_NHWC) if moves else tensor

    image, filters = channels_last(given.lhs), given.rhs
    if not given.layouts:
        shape = (operation.size("images"), *operation.sliding.size, window.channels)
        image = linalg.reshape(function, image, shape)
    if is_nchw:
        filters = linalg.transpose(function.weights, filters, FCHW_TO_HWCF)
    filters = linalg.reshape(function.weights, filters, matmul.rhs_shape)
    fused = tuple(
        linalg.reshape(function, channels_last(tensor), matmul.shape_along(own.dims))
        for tensor, own in zip(given.fused, given.epilogue.operands, strict=True)
    )
    product = convolve(replace(given, tensors=(image, filters), fused=fused))
    result = linalg.reshape(function, product, operation.with_layout("nhwc").result_shape)
    return linalg.transpose(function, result, TO_NCHW) if is_nchw else result


def copies_patches(operation: Product) -> bool:
    """A window of one pixel that skips none is a row of the image already."""
    window = operation.window
    return window is not None and (window.is_padded or max(*window.kernel, *window.stride) > 1)


def _patches(function: Function, image: Tensor, sliding: Sliding) -> Tensor:
    """Copy out a row for each pixel of the result, with all that its window covers."""
    window = sliding.window
    shape = (image.shape[0], *sliding.output, *window.kernel, window.channels)
    pixels, taps, read = window_indices(window)
    loops, reads = ", ".join(f"n{pixels}{taps}c"), ", ".join(["n", *read, "c"])
    return linalg.gather(function, padded_image(function, image, window), shape, loops, reads)


def with_planes_stacked(weights: Function, operation: Conv, filters: Tensor) -> Tensor:
    """Put the rows of a matrix of filters in the order that `operation.planar` has them."""
    if operation.rank < 3:
        return filters
    planes, *others = operation.geometry.kernel
    shape = planes, prod(others), operation.k // planes // prod(others), operation.n
    moved = linalg.transpose(weights, linalg.reshape(weights, filters, shape), (1, 0, 2, 3))
    return linalg.reshape(weights, moved, filters.shape)
