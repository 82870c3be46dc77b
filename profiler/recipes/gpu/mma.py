"""The `mma` recipe: tensor cores through IREE's own pipelines."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product

from ...backends.cuda.architectures import WARP, Architecture
from ...core.arithmetic import ceil_div
from ...core.target import Target
from ...emitters.attributes import MMA_INTRINSICS
from ...operations.product import Product
from ..base import Knob
from ..config import Config
from .cuda_tiling import CUDA_KNOBS, PIPELINES, CudaTilingRecipe, loop_sizes, pipeline_knob
from .tiling import covering

_INSTRUCTION = (16, 8, 16)


class Mma(CudaTilingRecipe):
    name = "mma"
    help = "warps multiply on tensor cores, through mma.sync"
    knobs = (
        *CUDA_KNOBS,
        Knob("sm", "a warp computes {} rows", is_required=True),
        Knob("sn", "a warp computes {} columns", is_required=True),
        replace(pipeline_knob(*PIPELINES), is_required=True),
    )
    hardware_classes = ("tensorcore", "mmasync")
    owner_knobs, owner_threads = ("sm", "sn"), WARP

    def supports(self, operation: Product, target: Target) -> bool:
        has_instruction = (operation.input_type, operation.result_type) in MMA_INTRINSICS
        return has_instruction and super().supports(operation, target)

    def configs(self, operation: Product, slices: int) -> Iterable[Config]:
        rows, columns = (covering(s, (16, 32, 64, 128, 256)) for s in (operation.m, operation.n))
        depths = covering(ceil_div(operation.k, slices), (16, 32, 64, 128))
        for wm, wn, sm, sn in product(rows, columns, *[(16, 32, 64)] * 2):
            if 1 <= (wm // sm) * (wn // sn) <= 16:
                for kr, pipeline in product(depths, PIPELINES):
                    tiles = {"wm": wm, "wn": wn, "sm": sm, "sn": sn, "kr": kr}
                    yield Config.of(self.name, **tiles, pipeline=pipeline, promote="both")

    def problem_of_owners(self, config: Config, threads: int) -> str:
        if threads % WARP:
            return f"mma.sync needs whole warps of {WARP} threads, not {threads} threads"
        sizes = (config["sm"], config["sn"], config["kr"])
        if any(size % unit for size, unit in zip(sizes, _INSTRUCTION, strict=True)):
            return "subgroup and reduction tiles must be multiples of 16x8x16"
        return ""

    def owner_fields(self, operation: Product, config: Config) -> dict[str, object]:
        intrinsic = MMA_INTRINSICS[operation.input_type, operation.result_type]
        fields: dict[str, object] = {"mma_kind": f"#iree_gpu.mma_layout<{intrinsic}>"}
        sm, sn = self.owner_tile(config)
        if config.word("pipeline") == "vector_distribute":
            basis = loop_sizes(operation, 1, config["wm"] // sm, config["wn"] // sn, 1)
            fields["subgroup_basis"] = [basis, list(range(len(basis)))]
        else:  # These count instructions, not elements.
            m, n, k = _INSTRUCTION
            fields["subgroup"] = loop_sizes(operation, 0, sm // m, sn // n, 0)
            fields["reduction"] = loop_sizes(operation, 0, 0, 0, config["kr"] // k)
        return fields

    def fragment_bytes(self, element_bytes: int) -> float:
        return 32 * element_bytes / WARP

    def rates(self, config: Config, architecture: Architecture) -> tuple[float, float]:
        """Without ldmatrix, fragments are read in small pieces."""
        return architecture.mma_rate, 2
