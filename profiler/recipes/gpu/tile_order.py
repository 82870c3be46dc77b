"""Which tile of the result, and which slice of K, each number stands for."""

from dataclasses import dataclass

from ...core.arithmetic import ceil_div
from ...emitters.builder import Index
from ...emitters.loops import Loops
from ..config import Config
from .kernel import CudaKernel


@dataclass(frozen=True)
class Work:
    """A unit of work is one tile of the result, over one slice of K."""

    slice: Index
    batch: Index
    row: Index
    column: Index
    k_start: Index
    k_stop: Index


class TileOrder:
    """Tiles go column by column in groups of `group` rows, for reuse in L2.

    The last group may be shorter.
    """

    def __init__(self, kernel: CudaKernel, config: Config) -> None:
        self._kernel, self._config = kernel, config
        self.steps = ceil_div(ceil_div(kernel.operation.k, kernel.slices), config["kr"])

    def count(self, code: Loops) -> Index:
        kernel, config = self._kernel, self._config
        across = ceil_div(kernel.n, config["wn"])
        return code.ceil_divide(kernel.m, config["wm"]) * kernel.batch * (kernel.slices * across)

    def work(self, number: Index) -> Work:
        code, kernel, config = self._kernel.code, self._kernel, self._config
        down, across = code.ceil_divide(kernel.m, config["wm"]), ceil_div(kernel.n, config["wn"])
        part, batch, tile = code.digits(number, (kernel.slices, kernel.batch, down * across))
        group = config["group"] or 1
        group_index, tile = code.digits(tile, (0, group * across))
        column, row = code.digits(
            tile, (0, code.minimum(down - group_index * group, group) if group > 1 else 1)
        )
        part = part if kernel.slices > 1 else 0
        corner = (group_index * group + row) * config["wm"], column * config["wn"]
        return Work(part, batch, *corner, *kernel.slice_of_k(part, config["kr"]))
