"""What `simt` and `mma` share: their attribute, their rules and their cost model.

IREE accepts many configs that break these rules, and miscompiles them.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence

from ...backends.cuda.architectures import (
    ARCHITECTURES,
    MAX_REGISTERS,
    WARP,
    Architecture,
    limit_broken,
)
from ...core.arithmetic import ceil_div
from ...core.elements import BYTES
from ...core.target import Target
from ...emitters.attributes import gpu_info, gpu_lowering_config
from ...emitters.builder import Function
from ...emitters.spec import SpecRule
from ...operations.product import Product
from ..base import SLICES, Candidate, Knob
from ..config import Config, Dispatch
from ..products import spec_rule_for
from .kernel import LAUNCH_CYCLES
from .tiling import WORKGROUP_KNOBS, GpuTilingRecipe, is_ragged, slice_length

PIPELINES = {"tile_and_fuse": "TileAndFuse", "vector_distribute": "VectorDistribute"}
CUDA_KNOBS = (
    *WORKGROUP_KNOBS,
    Knob("promote", words={"both": "both operands are staged in shared memory"}),
    Knob("threads", "the workgroup has {} threads, which must be what the tiles need"),
    Knob("sk", "{} subgroups split K, which must be 1"),
    SLICES,
)
_ROW_PADDING_BYTES = 8
# Round figures for recent GPUs, in cycles. They only rank configs.
_GLOBAL_LATENCY = 600
_GLOBAL_BYTES_A_CYCLE, _SHARED_BYTES_A_CYCLE = 32, 128
_BARRIER_CYCLES = 30


def pipeline_knob(*names: str) -> Knob:
    return Knob("pipeline", words={n: f"IREE's {PIPELINES[n]} pipeline lowers it" for n in names})


class CudaTilingRecipe(GpuTilingRecipe):
    backend = "cuda"

    @abstractmethod
    def configs(self, operation: Product, slices: int) -> Iterable[Config]:
        """Those to weigh. The ones that break a rule are dropped."""

    @abstractmethod
    def owner_fields(self, operation: Product, config: Config) -> dict[str, object]:
        """The part of the lowering config that shares a workgroup's tile out."""

    @abstractmethod
    def fragment_bytes(self, element_bytes: int) -> float:
        """What a thread holds in registers for each row and column of its owner's tile."""

    @abstractmethod
    def rates(self, config: Config, architecture: Architecture) -> tuple[float, float]:
        """Multiply-adds in a cycle, and what a byte costs of shared memory's bandwidth."""

    def problem_of_owners(self, config: Config, threads: int) -> str:
        return ""

    def pads_tiles(self, config: Config) -> bool:
        return config.word("pipeline") != "vector_distribute"

    def space(self, operation: Product, target: Target, slices: int) -> Iterable[Candidate]:
        for config in self.configs(operation, slices):
            dispatch = Dispatch(operation, config.split(slices))
            if self.problem(dispatch, target):
                continue
            if cycles := self._cycles(dispatch, ARCHITECTURES[target.arch]):
                yield Candidate(dispatch.config, cycles)

    def worthwhile_slices(self, operation: Product, target: Target) -> Sequence[int]:
        tiles = max(1, operation.batch * operation.m * operation.n // 64**2)
        room = 2 * ARCHITECTURES[target.arch].typical_sms
        return [count for count in (4, 16) if count * tiles <= room and operation.k >= 256 * count]

    def info(self, function: Function, operation: Product, config: Config) -> str:
        wm, wn, kr = config["wm"], config["wn"], config["kr"]
        fields: dict[str, object] = {
            "workgroup": loop_sizes(operation, 1, wm, wn, 0),
            "reduction": loop_sizes(operation, 0, 0, 0, kr),
        }
        if config.word("promote"):
            fields["promote_operands"] = [0, 1]
        if is_ragged(operation, config):
            fields["padding"] = loop_sizes(operation, 1, wm, wn, kr)
        translation = (
            f"#iree_gpu.pipeline<{PIPELINES[config.word('pipeline') or 'tile_and_fuse']}> "
            f"workgroup_size = [{self.threads(config)}, 1, 1] subgroup_size = {WARP}"
        )
        lowering = gpu_lowering_config(fields | self.owner_fields(operation, config))
        return gpu_info(function, lowering, translation)

    def spec_rule(self, dispatch: Dispatch[Product]) -> SpecRule | None:
        operation, config = dispatch.operation, dispatch.config

        def info(loops: str) -> str:
            needs_padding = is_ragged(operation, config) and not self.pads_tiles(config)
            if needs_padding or not loops.endswith("mnk"):
                return ""
            return self.info(Function(""), operation.plain(), config)

        return spec_rule_for(dispatch, info)

    def problem(self, dispatch: Dispatch[Product], target: Target) -> str:
        operation, config = dispatch.operation, dispatch.config
        rows, columns = self.owner_tile(config)
        if config["wm"] % rows or config["wn"] % columns:
            return "the workgroup tile must be a whole number of subgroup or thread tiles"
        if config["sk"] > 1:
            return "subgroups must not split K, since nothing adds their sums up"
        needed = self.threads(config)
        threads = config["threads"] or needed
        if problem := limit_broken(target.arch, threads, shared_bytes(dispatch)):
            return problem
        if problem := self.problem_of_owners(config, threads):
            return problem
        if threads != needed:
            return (
                f"the tiles need exactly {needed} threads to write all their output, not {threads}"
            )
        if is_ragged(operation, config, config.slices) and not config.word("promote"):
            return "tiles that do not divide the shape need promoted operands, which are padded"
        return ""

    def _cycles(self, dispatch: Dispatch[Product], architecture: Architecture) -> float | None:
        """None for a config that would not fit in the registers."""
        operation, config = dispatch.operation, dispatch.config
        wm, wn, kr, threads = config["wm"], config["wn"], config["kr"], self.threads(config)
        element, total = BYTES[operation.input_type], BYTES[operation.result_type]
        lines, staged = sum(self.owner_tile(config)), (wm + wn) * kr * element
        fragments = lines * self.fragment_bytes(element)
        registers = 32 + int(wm * wn * total / threads + fragments + staged / threads) // 4
        resident = architecture.resident_workgroups(threads, shared_bytes(dispatch), registers)
        if registers > MAX_REGISTERS or not resident:
            return None
        rate, read_cost = self.rates(config, architecture)
        reads = threads // self.owner_threads * lines * kr * element * read_cost
        step = (
            _BARRIER_CYCLES
            + wm * wn * kr / rate
            + reads / _SHARED_BYTES_A_CYCLE
            + staged / _GLOBAL_BYTES_A_CYCLE
        )
        outputs = operation.batch * ceil_div(operation.m, wm) * ceil_div(operation.n, wn)
        an_sm = ceil_div(outputs * config.slices, architecture.typical_sms)
        # One workgroup's loads are hidden only by the work of others on its SM.
        alone = step * max(1, 4 * WARP / threads) + _GLOBAL_LATENCY
        cycles = slice_length(dispatch) // kr * max(an_sm * step, ceil_div(an_sm, resident) * alone)
        cycles += an_sm * wm * wn * total / _GLOBAL_BYTES_A_CYCLE
        return cycles + LAUNCH_CYCLES * (2 if config.slices > 1 else 1)


def loop_sizes(operation: Product, batch: int, m: int, n: int, k: int) -> list[int]:
    return [batch, m, n, k] if operation.batched else [m, n, k]


def shared_bytes(dispatch: Dispatch[Product]) -> int:
    """An upper bound: a tile of each promoted input, with IREE's padding after each row."""
    operation, config = dispatch.operation, dispatch.config
    if not config.word("promote"):
        return 0

    def tile(lines: int, element: str, depth: int) -> int:
        return lines * depth * BYTES[element] + max(lines, depth) * _ROW_PADDING_BYTES

    total = sum(tile(config[side], operation.input_type, config["kr"]) for side in ("wm", "wn"))
    if is_ragged(operation, config, config.slices):
        # A ragged result goes through shared memory too, to be stored in part.
        total += tile(config["wm"], operation.result_type, config["wn"])
    return total
