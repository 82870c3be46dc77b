"""The `direct` recipe: `blocked` for a convolution, reading each window where it lies."""

from collections.abc import Callable
from dataclasses import replace

from ...core.config import Dispatch
from ...core.target import Target
from ..builder import Function, Tensor
from ..operands import Operands
from .blocked import Block, LhsWord, Nest, with_weights_packed
from .control import Index, Values
from .executable import Executable
from .packing import Range


def direct(function: Function, dispatch: Dispatch, target: Target, given: Operands) -> Tensor:
    """`given` has a padded NHWC image, and the rest in the shapes of the matmul."""
    product = replace(dispatch, operation=dispatch.operation.as_matmul())
    executable = Executable(product, target, with_weights_packed(function, product, given))
    _WindowNest(executable, dispatch).emit()
    return executable.call(function, product.operation.result_shape)


class _WindowNest(Nest):
    """K is a series of runs, in each of which the image's elements lie side by side."""

    def __init__(self, executable: Executable, dispatch: Dispatch) -> None:
        super().__init__(executable, dispatch.config["kc"])
        assert dispatch.operation.window
        self.window = dispatch.operation.window
        self.row_length = self.window.padded[1] * self.window.channels

    def over_k(
        self,
        block: Block,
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
