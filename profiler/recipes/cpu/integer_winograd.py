"""The `integer_winograd` recipe: a quantised 3×3 convolution in 4/9 of the multiplications.

With 2×2 tiles the transforms only add and subtract, once that of the filters is doubled. So all
fits in 16 bits, and the sums come out exact, times four. It is for processors that multiply
16-bit integers as fast as bytes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from ...core.arrays import Array
from ...core.target import Target
from ...emitters.builder import Function, Index, Tensor
from ...emitters.bytes import ByteVectors, byte_instructions
from ...emitters.epilogue import Operands, centred
from ...emitters.loops import Values
from ...emitters.vectors import vector_type
from ...operations.conv import Conv
from ...operations.quantized import QuantizedProduct
from ..base import Candidate, Recipe
from ..config import Config, Dispatch
from .gemm.base import problem_of_tile
from .integer_kernel import ByteStrip, LhsForm
from .strips import Strip
from .winograd import WINOGRAD_KNOBS, suits_winograd, transformed_filters, winograd_space
from .winograd_tiles import WinogradTiles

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
        conv, has_pairs = operation.product, byte_instructions(target).depth == 2
        return has_pairs and isinstance(conv, Conv) and suits_winograd(conv) and conv.k <= _DEEPEST

    def space(
        self, operation: QuantizedProduct, target: Target, slices: int
    ) -> Iterable[Candidate]:
        found = winograd_space(Config.of(self.name, tile=2), cast(Conv, operation.product), target)
        return (replace(each, config=each.config.but(tile=0)) for each in found)

    def problem(self, dispatch: Dispatch[QuantizedProduct], target: Target) -> str:
        return problem_of_tile(Dispatch(dispatch.operation.product, dispatch.config), target)

    def emit(
        self,
        function: Function,
        dispatch: Dispatch[QuantizedProduct],
        target: Target,
        given: Operands,
    ) -> list[Tensor]:
        conv, config, code = (
            cast(Conv, dispatch.operation.product),
            dispatch.config,
            ByteVectors(target),
        )
        image, zero, filters, filter_zero = dispatch.operation.split(given.tensors)
        filters = centred(function.weights, filters, filter_zero, "f32")
        filters = transformed_filters(function.weights, filters, conv, config, _FILTERS, "i16")
        tensors = (image, filters, zero) if isinstance(zero, Tensor) else (image, filters)
        tiles = _Tiles(
            code, Dispatch(conv, config), replace(given, tensors=tensors), (_IMAGE, _RESULT)
        )
        tiles.form = LhsForm(
            code, image.element, tiles.kernel.inputs[2] if isinstance(zero, Tensor) else zero
        )
        tiles.emit()
        return [
            tiles.kernel.call(
                function, conv.result_shape, (config["mr"], config["nr"], config["kr"])
            )
        ]


class _Tiles(WinogradTiles):
    image_type = "i16"
    code: ByteVectors
    form: LhsForm

    def new_strip(self, rows: int, width: int) -> Strip:
        return ByteStrip(self.form, self.kernel, self.window, rows, width)

    def step(self, rows: Sequence[Index], columns: Sequence[Index], totals: Values) -> Values:
        code, count, each = self.code, 2 * self.code.lanes, iter(totals)
        right = [
            code.as_words(code.load(self.kernel.inputs[1], at, count, count), "i16")
            for at in columns
        ]
        left = (code.word_at(self.transformed[0], at) for at in rows)
        return [code.add_dot(next(each), word, words) for word in left for words in right]

    def as_sums(self, value: str) -> str:
        return self.code.on("arith.shrsi", self.code.register, value, self.code.repeated(2))

    def transform(self, matrix: Array, values: Sequence[str]) -> list[str]:
        code, results = self.code, []
        kind = vector_type(2 * code.lanes, "i16") if matrix is _IMAGE else code.register
        for row in matrix:
            first, *rest = sorted(np.flatnonzero(row).tolist(), key=lambda place: -row[place])
            total = values[first]
            for place in rest:
                total = code.on(
                    "arith.addi" if row[place] > 0 else "arith.subi", kind, total, values[place]
                )
            results.append(total)
        return results
