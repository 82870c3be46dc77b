"""The `spirv` recipe, within the limits that every Vulkan device has."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from math import prod

from ...core.arithmetic import ceil_div
from ...core.target import Target
from ...emitters import linalg
from ...emitters.attributes import gpu_info
from ...emitters.builder import Function, Tensor
from ...operations.matmul import Matmul
from ...operations.product import Product
from ..base import Candidate
from ..config import Config, Dispatch
from .tiling import THREAD_KNOBS, WORKGROUP_KNOBS, GpuTilingRecipe

_MAX_THREADS, _MAX_SHARED_BYTES, _MAX_WORKGROUPS = 128, 16 << 10, 65535


class Spirv(GpuTilingRecipe):
    name = "spirv"
    help = "each Vulkan invocation computes a tile of its own, from shared memory"
    backend = "vulkan"
    knobs = (*WORKGROUP_KNOBS, *THREAD_KNOBS)
    hardware_classes = ("simt", "ffma")

    def supports(self, operation: Product, target: Target) -> bool:
        return operation.input_type == "f32" and super().supports(operation, target)

    def space(self, operation: Product, target: Target, slices: int) -> Iterable[Candidate]:
        for wm, wn, tm, kr in product((16, 32, 64), (16, 32, 64), (2, 4, 8), (8, 16, 32)):
            config = Config.of(self.name, wm=wm, wn=wn, tm=tm, tn=4, kr=kr)
            threads, staged = self.threads(config), (wm + wn) * kr * 4
            grid = (ceil_div(operation.m, wm), ceil_div(operation.n, wn), operation.batch)
            # The threads copy both tiles together, four floats each at a time.
            copies_evenly = min(wm, wn) * kr % (4 * threads) == 0
            fits = staged <= _MAX_SHARED_BYTES * 3 // 4 and max(grid) <= _MAX_WORKGROUPS
            if 32 <= threads <= _MAX_THREADS and copies_evenly and fits:
                step = wm * wn * kr * (1 + 1 / tm) + 4 * staged + 2000
                yield Candidate(config, prod(grid) * ceil_div(operation.k, kr) * step)

    def pads_tiles(self, config: Config) -> bool:
        return False

    def product(
        self,
        function: Function,
        dispatch: Dispatch[Matmul],
        target: Target,
        lhs: Tensor,
        rhs: Tensor,
    ) -> Tensor:
        operation = dispatch.operation
        lhs = linalg.swap_last_dims(function, lhs) if operation.lhs_transposed else lhs
        rhs = linalg.swap_last_dims(function, rhs) if operation.rhs_transposed else rhs
        row_major = replace(dispatch, operation=operation.with_layout("tt"))
        return super().product(function, row_major, target, lhs, rhs)

    def info(self, function: Function, operation: Product, config: Config) -> str:
        tiles = [config["wm"], config["wn"], config["kr"]]
        tiles = [1, *tiles] if operation.batched else tiles
        threads = [config["wn"] // config["tn"], config["wm"] // config["tm"], 1]
        return gpu_info(
            function,
            f"#iree_codegen.lowering_config<tile_sizes = [{tiles}]>",
            f"#iree_gpu.spirv_pipeline<MatmulPromoteVectorize> workgroup_size = {threads}",
            ["pipeline_depth = 1", "store_stage = 1"],
        )
