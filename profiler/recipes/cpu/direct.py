"""The `direct` recipe: `blocked` for a convolution, reading each window where it lies."""

from collections.abc import Callable, Iterable

from ...core.target import Target
from ...emitters.builder import Function, Tensor
from ...emitters.epilogue import Operands
from ...emitters.loops import Index, Values
from ...emitters.words import Word
from ...operations.conv import Conv
from ...operations.window import Window
from ..base import Candidate, Recipe
from ..config import Dispatch
from ..products import in_nhwc
from .gemm.base import problem_of_tile
from .gemm.machine import Machine
from .gemm.nest import NEST_KNOBS, CacheBlock, LhsWord, Nest, with_weights_packed
from .gemm.packing import Range
from .gemm.space import nest_space
from .gemm.workgroup import Workgroup


class Direct(Recipe[Conv]):
    name = "direct"
    help = "explicit loops that read each window of the image where it lies"
    backend = "cpu"
    operation_type = Conv
    knobs = NEST_KNOBS
    is_opaque = True

    def supports(self, operation: Conv, target: Target) -> bool:
        return Word.of(operation.input_type).depth == 1

    def space(self, operation: Conv, target: Target, slices: int) -> Iterable[Candidate]:
        machine = Machine(operation.as_matmul(), target)
        return nest_space(self.name, machine, slices, operation.geometry.run)

    def problem(self, dispatch: Dispatch[Conv], target: Target) -> str:
        config, run = dispatch.config, dispatch.operation.geometry.run
        if config.word("pack") != "rhs":
            return "pack must be rhs"
        if config["kc"] % run:
            return f"kc must be a multiple of {run}"
        return problem_of_tile(dispatch, target)

    def emit(
        self, function: Function, dispatch: Dispatch[Conv], target: Target, given: Operands
    ) -> list[Tensor]:
        operation = dispatch.operation
        matmul = Dispatch(operation.as_matmul(), dispatch.config)

        def convolve(given: Operands) -> Tensor:
            workgroup = Workgroup(matmul, target, with_weights_packed(function, matmul, given))
            _WindowNest(workgroup, operation.geometry).emit()
            return workgroup.call(function, matmul.operation.result_shape)

        return [in_nhwc(function, operation, given, convolve)]


class _WindowNest(Nest):
    """K is a series of runs, in each of which the image's elements lie side by side."""

    def __init__(self, workgroup: Workgroup, window: Window) -> None:
        super().__init__(workgroup, workgroup.config["kc"])
        self.window = window
        self.row_length = self.window.padded[1] * self.window.channels

    def over_k(
        self,
        block: CacheBlock,
        rows: tuple[Index, Index, int],
        sums: Values,
        sweep: Callable[[Range, LhsWord, Values], Values],
    ) -> Values:
        code, run = self.code, self.window.run
        _, first_pixel, height = rows
        corners = [self._corner(first_pixel + row) for row in range(height)]

        def one_run(start: Index, sums: Values) -> Values:
            offset = self._offset(code.divide(start, run)) - start

            def word(row: int, k: Index) -> str:
                return code.splat(block.lhs.buffer, corners[row] + offset + k)

            return sweep((start, start + run), word, sums)

        return code.carry("run", (*block.k, run), sums, code.register, one_run)

    def _corner(self, pixel: Index) -> Index:
        """Where a pixel's window starts in the image."""
        window = self.window
        (height, width), (down, across) = window.output, window.stride
        line = self.code.divide(pixel, width)
        image = self.code.divide(line, height) if window.images > 1 else 0
        top = image * window.padded[0] + (line - image * height) * down
        return top * self.row_length + (pixel - line * width) * (across * window.channels)

    def _offset(self, run: Index) -> Index:
        """From a window's corner to one of its runs."""
        window = self.window
        runs_a_row = window.kernel[1] * window.channels // window.run
        row = self.code.divide(run, runs_a_row)
        down, across = window.dilation
        return row * (down * self.row_length) + (run - row * runs_a_row) * (
            across * window.channels
        )
