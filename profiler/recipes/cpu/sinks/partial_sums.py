"""The sink for a nest that takes K in blocks. Between them, the result holds the partial sums,
or a buffer of their own does if the epilogue changes their type."""

from functools import partial
from itertools import product

from ....core.arithmetic import ceil_div
from ....core.elements import is_float
from ....emitters.builder import Index
from ....emitters.epilogue import Epilogue
from ....emitters.loops import Values
from ....emitters.vectors import Buffer
from ..gemm.nest import LoopState, Sink
from ..gemm.workgroup import Workgroup


def can_fuse(epilogue: Epilogue, element: str) -> bool:
    """Tell whether the epilogue's result has the product's type, or is another float."""
    result = epilogue.result_element(element)
    return result == element or (is_float(result) and is_float(element))


class PartialSums(Sink):
    def __init__(self, workgroup: Workgroup) -> None:
        super().__init__(workgroup)
        self.sums = workgroup.result
        if self.sums.element != workgroup.element and workgroup.kc < workgroup.k_words:
            self.sums = workgroup.further_result(self.sums.size, workgroup.element)

    def _at(self, tile: LoopState, row: Index, column: Index) -> Buffer:
        row += tile.origin + tile.first_row
        return self.sums + self.workgroup.result_offset(
            tile.batch, row, tile.panel * self.nr + column
        )

    def _places(self, tile: LoopState) -> list[tuple[int, tuple[int, int]]]:
        return list(product(range(tile.height), self.code.split(tile.width)))

    def start(self, tile: LoopState) -> Values:
        code, element, places = self.code, self.sums.element, self._places(tile)

        def earlier() -> Values:
            loaded = (code.load(self._at(tile, row, at), valid) for row, (at, valid) in places)
            return [code.convert(each, element, code.lane_type) for each in loaded]

        # The sums go on from the earlier ones if this is not the first block of K.
        zeros = [code.zeros()] * len(places)
        return code.choose((self.workgroup.k_range[0], tile.k[0]), code.register, earlier, zeros)

    def store(self, tile: LoopState, totals: Values) -> None:
        for total, (row, (at, valid)) in zip(totals, self._places(tile), strict=True):
            self.code.store(total, self._at(tile, row, at), valid)

    def finish(self, tile: LoopState, totals: Values) -> None:
        code, workgroup = self.code, self.workgroup
        totals = [code.convert(each, code.lane_type, workgroup.element) for each in totals]
        placed = list(zip(totals, self._places(tile), strict=True))
        store = partial(self.store, tile, totals)

        def finish_in_registers() -> None:
            first_row, column = tile.origin + tile.first_row, tile.panel * self.nr
            for total, (row, (at, valid)) in placed:
                workgroup.finish(tile.batch, first_row + row, column + at, valid, total)

        # The partial sums are stored if this is not the last block of K.
        if not workgroup.epilogue.steps:
            store()
        elif workgroup.epilogue.is_light and tile.row_tiling.is_common(tile.height):
            code.branch(tile.k[1], workgroup.k_words, store, finish_in_registers)
        else:
            code.branch(tile.k[1], workgroup.k_words, store, partial(super().finish, tile, totals))

    def prefetch(self, tile: LoopState, k: Index) -> None:
        """Fetch a row or so of the next tile, and of what the epilogue adds to it."""
        if not self.config["prefetch"]:
            return
        code, workgroup = self.code, self.workgroup
        down: Index = tile.height
        across: Index = 0
        if not workgroup.keeps_panel and workgroup.block_panels > 1:
            is_last = code.divide(tile.panel + 1, code.maximum(tile.panels[1], 1))  # 0 or 1.
            down = is_last * tile.height
            across = (1 - is_last * (tile.panel + 1 - tile.panels[0])) * self.nr
        iterations = max(1, min(workgroup.kc, workgroup.k_words) // tile.unrolling)
        rows = ceil_div(tile.height, iterations)
        first = code.minimum(code.divide(k - tile.k[0], tile.unrolling) * rows, tile.height - rows)
        for row, buffer in product(range(rows), [self.sums, *self._residuals()]):
            start = self._at(tile, down + first + row, across + buffer.line_length - 1).start
            code.prefetch(buffer + (start - self.sums.start), level=1, count=tile.width)

    def _residuals(self) -> list[Buffer]:
        """List the epilogue's operands that are as large as the result, if K is a single block."""
        workgroup = self.workgroup
        if workgroup.kc < workgroup.k_words:
            return []
        return [each for each in workgroup.fused if each.size == self.sums.size]
