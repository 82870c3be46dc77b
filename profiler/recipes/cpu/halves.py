"""The `halves` recipe, for rotary embedding. IREE makes a scalar gather of the swap of halves."""

from collections.abc import Iterable

from ...core.target import Target
from ...emitters.builder import Function, Index, Tensor
from ...emitters.epilogue import Operands
from ...emitters.vectors import Vectors
from ...operations.rotary import Rotary
from ..base import Candidate, Recipe
from ..config import Dispatch
from .loop_kernel import LoopKernel
from .rows import Rows, row_sharing, row_space


class Halves(Recipe[Rotary]):
    name = "halves"
    help = "explicit loops that read both halves of a row where they lie"
    backend = "cpu"
    operation_type = Rotary
    knobs = Rows.knobs
    takes_ranges = reads_layouts = True

    def space(self, operation: Rotary, target: Target, slices: int) -> Iterable[Candidate]:
        return row_space(self.name, operation, target)

    def emit(
        self, function: Function, dispatch: Dispatch[Rotary], target: Target, given: Operands
    ) -> list[Tensor]:
        shape, length = dispatch.operation.result_shape, dispatch.operation.length
        code = Vectors("f32", target.vector_bytes, target.features)
        sharing = row_sharing(dispatch.operation, target)
        kernel = LoopKernel(code, dispatch.config, sharing, given, (1, *shape), "f32")
        layouts = [given.layout(place, shape) for place in range(len(kernel.inputs))]
        with code.loop("row", *kernel.share(shape[0])) as row:
            starts = [each.offset + code.offset(each.axes[0], row) for each in layouts]

            def turn(column: Index, valid: int) -> None:
                places = column, column + length // 2
                source, cosines, sines = (
                    [code.load(buffer + start + at, valid) for at in places]
                    for buffer, start in zip(kernel.inputs, starts, strict=True)
                )
                turned = code.op("arith.negf", source[1]), source[0]
                for half, at in enumerate(places):
                    kept = code.op("arith.mulf", source[half], cosines[half])
                    total = code.multiply_add(turned[half], sines[half], kept)
                    kernel.finish(0, row, at, valid, total)

            code.each_vector(length // 2, turn)
        return kernel.call(function, shape)
