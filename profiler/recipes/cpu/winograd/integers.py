"""The `integer_winograd` recipe: a quantised 3×3 convolution in 4/9 of the multiplications.

With 2×2 tiles the transforms only add and subtract, once that of the filters is doubled. So all
fits in 16 bits, and the sums come out exact, times four. It is for processors that multiply
16-bit integers as fast as bytes.
"""

from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np

from ....core.arrays import Array
from ....core.elements import BITS
from ....core.target import Target
from ....emitters.builder import Function, Tensor
from ....emitters.epilogue import Operands, centred
from ....operations.conv import Conv
from ....operations.quantized import QuantizedProduct
from ...base import Candidate, Recipe
from ...config import Dispatch
from ..gemm.base import problem_of_tile
from ..microkernels import micro_kernel
from ..microkernels.base import QUANTIZED
from ..sources.conversions import QuantizedConversion
from .floats import WINOGRAD_KNOBS, problem_of_strips, suits_winograd, winograd_space
from .kernel import WinogradKernel, transformed_filters

_IMAGE = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
_FILTERS = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]], float)
_RESULT = np.array([[1, 1, 1, 0], [0, 1, -1, -1]])
_DEEPEST = (2**31 - 1) // (4 * 255**2)


class IntegerWinograd(Recipe[QuantizedProduct]):
    name = "integer_winograd"
    help = "Winograd's transforms of 2×2 tiles in 16-bit integers, which are exact"
    backend = "cpu"
    operation_type = QuantizedProduct
    knobs = WINOGRAD_KNOBS
    takes_ranges = True

    def supports(self, operation: QuantizedProduct, target: Target) -> bool:
        conv, has_pairs = operation.product, micro_kernel(QUANTIZED, target).lhs == "i16"
        return has_pairs and isinstance(conv, Conv) and suits_winograd(conv) and conv.k <= _DEEPEST

    def space(
        self, operation: QuantizedProduct, target: Target, slices: int
    ) -> Iterable[Candidate]:
        conv, micro = cast(Conv, operation.product), micro_kernel(QUANTIZED, target)
        for each in winograd_space(self.name, 2, conv, micro):
            yield Candidate(each.config.but(tile=0), each.cost)

    def problem(self, dispatch: Dispatch[QuantizedProduct], target: Target) -> str:
        conv = Dispatch(cast(Conv, dispatch.operation.product), dispatch.config)
        micro = micro_kernel(QUANTIZED, target)
        return problem_of_strips(conv) or problem_of_tile(dispatch.config, micro)

    def emit(
        self,
        function: Function,
        dispatch: Dispatch[QuantizedProduct],
        target: Target,
        given: Operands,
    ) -> list[Tensor]:
        conv = Dispatch(cast(Conv, dispatch.operation.product), dispatch.config)
        micro = micro_kernel(QUANTIZED, target)
        image, zero, filters, filter_zero = dispatch.operation.split(given.tensors)
        filters = centred(function.weights, filters, filter_zero, "f32")
        filters = transformed_filters(function.weights, filters, conv, _FILTERS, micro)
        kernel = _Kernel(micro, conv, given.with_tensors(image, filters, zero), _IMAGE, _RESULT)
        conversion = QuantizedConversion(micro, image.element, kernel.bound(zero))
        return [kernel.convolve(function, conversion, conv.operation.result_shape)]


class _Kernel(WinogradKernel):
    def transform_image(self, values: Sequence[str]) -> list[str]:
        return [self._signed_sum(row, values, "i16") for row in _IMAGE]

    def transform_result(self, values: Sequence[str]) -> list[str]:
        return [self._signed_sum(row, values, "i32") for row in _RESULT]

    def rescaled(self, value: str) -> str:
        return self.code.op("arith.shrsi", value, self.code.repeated(2))

    def _signed_sum(self, signs: Array, values: Sequence[str], element: str) -> str:
        first, *rest = sorted(np.flatnonzero(signs).tolist(), key=lambda place: -signs[place])
        total, lanes = values[first], self.micro.bits // BITS[element]
        for place in rest:
            op = "arith.addi" if signs[place] > 0 else "arith.subi"
            total = self.code.op(op, total, values[place], element=element, lanes=lanes)
        return str(total)
