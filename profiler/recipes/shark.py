"""SHARK Studio's config entries, to and from our configs."""

from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from ..backends.cuda.architectures import WARP
from ..core.arithmetic import ceil_div
from ..core.errors import ProfilerError, unknown
from ..core.target import Target
from ..emitters.attributes import MMA_INTRINSICS
from ..operations.base import Operation
from ..operations.product import Product
from .base import check_config, recipe_of
from .config import Config, Dispatch
from .gpu.cuda_tiling import CudaTilingRecipe

_Sizes = list[Annotated[int, Field(ge=0, lt=2**24)]]
_GPU_PIPELINES = ("GPU", "GPU_TENSORCORE")


class Option(BaseModel):
    model_config = ConfigDict(extra="allow")

    pipeline: str
    work_group_tile_sizes: _Sizes = []
    work_group_sizes: _Sizes = []
    l1_tile_sizes: _Sizes = Field(
        [], validation_alias=AliasChoices("l1_tile_sizes", "parallel_tile_sizes")
    )
    vector_tile_sizes: _Sizes = Field(
        [], validation_alias=AliasChoices("vector_tile_sizes", "reduction_tile_sizes")
    )
    split_k: int | None = Field(None, ge=0, lt=2**24)
    pipeline_depth: int | None = Field(None, ge=0, lt=2**24)
    operation: str = ""
    """A file that we exported says what the entry was tuned for."""

    @property
    def backend(self) -> str | None:
        """An entry that only keeps its op's place has no backend."""
        name = self.pipeline.strip().upper()
        if name in _GPU_PIPELINES or name.startswith("CPU"):
            return "cuda" if name in _GPU_PIPELINES else "cpu"
        if name != "DEFAULT":
            raise unknown("pipeline", self.pipeline, [*_GPU_PIPELINES, "CPU…", "default"])
        return None


class OptionsFile(BaseModel):
    options: list[Option]

    @property
    def backend(self) -> str:
        backends = {option.backend for option in self.options} - {None}
        if not backends:
            raise ProfilerError("it has no option that names a CPU or GPU pipeline.")
        if len(backends) > 1:
            raise ProfilerError("its options must all be for the CPU, or all for a GPU.")
        return str(backends.pop())


def config_of(
    option: Option, operation: Operation, is_batched: bool, remarks: list[str], target: Target
) -> Config:
    """`is_batched` is whether the model's op has a batch loop, which the operation may lack."""
    assert isinstance(operation, Product)
    if option.backend == "cuda":
        return _gpu_config(option, operation, is_batched, remarks, target)
    if option.pipeline_depth:
        remarks.append("pipeline_depth has no meaning on a CPU")
    return _cpu_config(option, operation, is_batched, remarks)


def _mnk(sizes: Sequence[int], operation: Product, is_batched: bool) -> list[int]:
    """Pick the tile sizes of M, N and K from those of the op's own loops. 0 means not tiled."""
    if operation.window and len(sizes) > 3:
        loops = list(zip(operation.result_dims + "kkk", sizes, strict=False))
        groups = ([size for loop, size in loops if loop == dim and size] for dim in "mnk")
        return [prod(group) if group else 0 for group in groups]
    has_batch = len(sizes) == 4 or (is_batched and len(sizes) == 3 and sizes[0] <= 1 < sizes[2])
    return [*sizes[has_batch:], 0, 0, 0][:3]


def _cpu_config(option: Option, operation: Product, is_batched: bool, remarks: list[str]) -> Config:
    levels = (option.work_group_tile_sizes, option.l1_tile_sizes, option.vector_tile_sizes)
    outer, middle, inner = (_mnk(sizes, operation, is_batched) for sizes in levels)
    if any(inner[:2]) and any(middle):
        remarks.append("l1_tile_sizes has no meaning beside vector tiles for M and N")
    mr, nr, kr = (vector or l1 or 1 for vector, l1 in zip(inner, middle, strict=True))
    mc, nc = outer[0] or operation.m, outer[1] or operation.n
    # IREE takes a slice's length, so the count is the one that this length gives.
    slices = ceil_div(operation.k, ceil_div(operation.k, option.split_k or 1))
    return Config.of("tiled", mc=mc, nc=nc, mr=mr, nr=nr, kr=kr).split(slices)


def _gpu_config(
    option: Option, operation: Product, is_batched: bool, remarks: list[str], target: Target
) -> Config:
    wm, wn, kr = _mnk(option.work_group_tile_sizes, operation, is_batched)
    across, down, deep = [*option.work_group_sizes, 1, 1, 1][:3]
    uses_mma = option.pipeline.strip().upper() == "GPU_TENSORCORE"
    warps = across // WARP
    if uses_mma and option.pipeline_depth and warps and down and not (wm % down or wn % warps):
        tile = {"wm": wm, "wn": wn, "kr": kr, "sm": wm // down, "sn": wn // warps}
        staged = Config.of("pipelined", **tile, stages=option.pipeline_depth).split(
            option.split_k or 1
        )
        with suppress(ProfilerError):
            check_config(Dispatch(operation, staged), target)
            return staged
    if option.pipeline_depth:
        remarks.append(
            "pipeline_depth is dropped, since `pipelined` does not take this type or tile"
        )
    if uses_mma and (operation.input_type, operation.result_type) not in MMA_INTRINSICS:
        remarks.append(f"IREE has no tensor cores for {operation.input_type}, so it is SIMT")
        uses_mma = False
    owners = across // WARP if uses_mma else across
    if not (wm and wn and kr and owners and down) or deep != 1 or wn % owners or wm % down:
        raise ProfilerError("its entry's work_group_sizes do not divide its three tile sizes")
    shared = Config.of("simt", wm=wm, wn=wn, kr=kr, promote="both").split(option.split_k or 1)
    if not uses_mma:
        return shared.but(tm=wm // down, tn=wn // owners)
    tiles = shared.but(sm=wm // down, sn=wn // owners, pipeline="tile_and_fuse")
    return Config("mma", tiles.knobs)


def as_option(dispatch: Dispatch) -> dict[str, Any] | None:
    """Return None for a config that the format cannot express."""
    operation, config = dispatch.operation, dispatch.config
    if not isinstance(operation, Product):
        return None
    recipe, batch = recipe_of(config), [1] if operation.batched else []
    fields: dict[str, Any]
    if config.recipe == "tiled":
        fields = {
            "pipeline": "CPUDoubleTilingExpert",
            "work_group_tile_sizes": [*batch, config["mc"], config["nc"], 0],
            "l1_tile_sizes": [*batch, config["mr"], config["nr"], 0],
            "vector_tile_sizes": [0] * (2 + len(batch)) + [config["kr"]],
        }
    elif config.recipe == "pipelined":
        fields = {
            "pipeline": "GPU_TENSORCORE",
            "work_group_tile_sizes": [*batch, config["wm"], config["wn"], config["kr"]],
            "work_group_sizes": [
                config["wn"] // config["sn"] * WARP,
                config["wm"] // config["sm"],
                1,
            ],
            "pipeline_depth": config["stages"],
        }
    elif (
        isinstance(recipe, CudaTilingRecipe)
        and config.word("promote")
        and recipe.pads_tiles(config)
    ):
        (rows, columns), uses_mma = recipe.owner_tile(config), config.recipe == "mma"
        across = config["wn"] // columns * recipe.owner_threads
        fields = {
            "pipeline": "GPU_TENSORCORE" if uses_mma else "GPU",
            "work_group_tile_sizes": [*batch, config["wm"], config["wn"], config["kr"]],
            "work_group_sizes": [across, config["wm"] // rows, 1],
        }
    else:
        return None
    split = {"split_k": config.slices} if config.slices > 1 else {}
    return {"operation": operation.name, **fields, **split}
