"""SHARK Studio's config files: the n-th entry goes on the n-th matching op."""

from collections.abc import Sequence
from math import prod
from typing import Annotated

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from ..backends.registry import backend_of
from ..core.arithmetic import ceil_div
from ..core.config import Config, Dispatch
from ..core.errors import ProfilerError, unknown
from ..core.gpu_tiles import MMA_TYPES, SUBGROUP
from ..core.operation import Operation
from ..core.target import Target
from .plan import Choice, Plan
from .sites import Site

Sizes = list[Annotated[int, Field(ge=0, lt=2**24)]]
_GPU_PIPELINES = ("GPU", "GPU_TENSORCORE")


class Option(BaseModel):
    model_config = ConfigDict(extra="allow")

    pipeline: str
    work_group_tile_sizes: Sizes = []
    work_group_sizes: Sizes = []
    l1_tile_sizes: Sizes = Field(
        [], validation_alias=AliasChoices("l1_tile_sizes", "parallel_tile_sizes")
    )
    vector_tile_sizes: Sizes = Field(
        [], validation_alias=AliasChoices("vector_tile_sizes", "reduction_tile_sizes")
    )
    split_k: int | None = Field(None, ge=0, lt=2**24)
    operation: str = ""
    """What it was tuned for, in a file that we exported."""

    @property
    def backend(self) -> str | None:
        """None for an entry that only keeps its op's place."""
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


def legacy_plan(sites: Sequence[Site], file: OptionsFile, target: Target) -> tuple[Plan, list[str]]:
    """The plan, and what the user should know of the translation."""
    backend, notes, choices = backend_of(target), [], []
    if len(sites) != len(file.options):
        notes.append(
            f"entries and matching ops differ in number: the file has {len(file.options)} and the "
            f"model {len(sites)}, so only the first {min(len(sites), len(file.options))} are paired"
        )
    for number, (site, option) in enumerate(zip(sites, file.options, strict=False), 1):
        remarks = [f"{key} has no meaning in today's IREE" for key in option.model_extra or ()]
        try:
            if not site.readings or not option.backend:
                raise ProfilerError(site.reason or "its entry leaves it to IREE")
            reading = site.readings[-1]
            if option.operation and not _is_for(option, site):
                remarks.append(
                    f"it is for {option.operation}, and goes on {reading.operation.name}"
                )
            translate = _gpu_config if option.backend == "cuda" else _cpu_config
            config = translate(option, reading.operation, site, remarks)
            backend.flags(target, Dispatch(reading.operation, config))  # Refuses a broken one.
            choices.append(Choice(site, reading, config))
        except ProfilerError as error:
            choices.append(Choice(site, reason=str(error).rstrip(".")))
        notes += [f"entry {number}: {remark}" for remark in remarks]
    choices += [Choice(site, reason="no entry is left for it") for site in sites[len(choices) :]]
    return Plan(tuple(backend.target_flags(target)), choices), notes


def _is_for(option: Option, site: Site) -> bool:
    try:
        return Operation.parse(option.operation).plain() in [
            r.operation.plain() for r in site.readings
        ]
    except ProfilerError:
        return False


def _mnk(sizes: Sequence[int], operation: Operation, site: Site) -> list[int]:
    """Tile sizes for M, N and K from those for the op's own loops. 0 means not tiled."""
    if operation.window and len(sizes) > 3:
        loops = list(zip(operation.result_dims + "kkk", sizes, strict=False))
        groups = ([size for loop, size in loops if loop == dim and size] for dim in "mnk")
        return [prod(group) if group else 0 for group in groups]
    has_batch = len(sizes) == 4 or (
        site.family == "bmm" and len(sizes) == 3 and sizes[0] <= 1 < sizes[2]
    )
    return [*sizes[has_batch:], 0, 0, 0][:3]


def _cpu_config(option: Option, operation: Operation, site: Site, remarks: list[str]) -> Config:
    levels = (option.work_group_tile_sizes, option.l1_tile_sizes, option.vector_tile_sizes)
    outer, middle, inner = (_mnk(sizes, operation, site) for sizes in levels)
    if any(inner[:2]) and any(middle):
        remarks.append("l1_tile_sizes has no meaning beside vector tiles for M and N")
    mr, nr, kr = (vector or l1 or 1 for vector, l1 in zip(inner, middle, strict=True))
    mc, nc = outer[0] or operation.m, outer[1] or operation.n
    # IREE takes a slice's length, so the count is the one that this length gives.
    slices = ceil_div(operation.k, ceil_div(operation.k, option.split_k or 1))
    return Config.of("tiled", mc=mc, nc=nc, mr=mr, nr=nr, kr=kr, slices=slices * (slices > 1))


def _gpu_config(option: Option, operation: Operation, site: Site, remarks: list[str]) -> Config:
    wm, wn, kr = _mnk(option.work_group_tile_sizes, operation, site)
    across, down, deep = [*option.work_group_sizes, 1, 1, 1][:3]
    uses_mma = option.pipeline.strip().upper() == "GPU_TENSORCORE"
    if uses_mma and (operation.input_type, operation.result_type) not in MMA_TYPES:
        remarks.append(f"IREE has no tensor cores for {operation.input_type}, so it is SIMT")
        uses_mma = False
    owners = across // SUBGROUP if uses_mma else across
    if not (wm and wn and kr and owners and down) or deep != 1 or wn % owners or wm % down:
        raise ProfilerError("its entry's work_group_sizes do not divide its three tile sizes")
    slices = option.split_k or 0
    shared = Config.of("simt", wm=wm, wn=wn, kr=kr, promote="both", slices=slices * (slices > 1))
    if not uses_mma:
        return shared.but(tm=wm // down, tn=wn // owners)
    tiles = shared.but(sm=wm // down, sn=wn // owners, pipeline="tile_and_fuse")
    return Config("mma", tiles.knobs)
