"""The `simt` recipe: IREE's TileAndFuse with a tile for each thread."""

from collections.abc import Iterable
from itertools import product

from ...backends.cuda.architectures import WARP, Architecture
from ...core.arithmetic import ceil_div
from ...operations.product import Product
from ..config import Config
from .cuda_tiling import CUDA_KNOBS, CudaTilingRecipe, loop_sizes, pipeline_knob
from .tiling import THREAD_KNOBS, covering


class Simt(CudaTilingRecipe):
    name = "simt"
    help = "each GPU thread computes a tile of its own"
    knobs = (*CUDA_KNOBS, *THREAD_KNOBS, pipeline_knob("tile_and_fuse"))
    hardware_classes = ("simt", "ffma")

    def configs(self, operation: Product, slices: int) -> Iterable[Config]:
        def sides(size: int) -> list[int]:
            return covering(size, (1, 2, 4, 8, 16, 32, 64, 128, 256))[-5:]

        depths = covering(ceil_div(operation.k, slices), (1, 2, 4, 8, 16, 32, 64))[-4:]
        for wm, wn, tm, tn in product(sides(operation.m), sides(operation.n), *[(1, 2, 4, 8)] * 2):
            threads = (wm // tm) * (wn // tn)
            is_square_enough = max(tm, tn) <= 2 * min(tm, tn) or min(wm, wn) < 16
            if min(WARP, wm * wn) <= threads <= 512 and is_square_enough:
                if threads < WARP and (wm < operation.m or wn < operation.n):
                    continue
                for kr, promote in product(depths, ("both", "")):
                    yield Config.of(self.name, wm=wm, wn=wn, tm=tm, tn=tn, kr=kr, promote=promote)

    def owner_fields(self, operation: Product, config: Config) -> dict[str, object]:
        return {"thread": loop_sizes(operation, 1, config["tm"], config["tn"], 0)}

    def fragment_bytes(self, element_bytes: int) -> float:
        return 4 * max(element_bytes, 4)

    def rates(self, config: Config, architecture: Architecture) -> tuple[float, float]:
        """The threads of a warp share their reads."""
        rate = architecture.simt_rate * min(1, self.threads(config) / WARP)
        return rate, 0.4 if config.word("promote") else 1.6
