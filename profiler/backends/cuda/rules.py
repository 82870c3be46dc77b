"""What makes a CUDA config valid. IREE accepts many that are not, and miscompiles them."""

from ...core.arithmetic import ceil_div
from ...core.config import Dispatch
from ...core.dtypes import BYTES
from ...core.gpu_tiles import MMA_SHAPE, MMA_TYPES, inner_tile, threads_of
from .architectures import ARCHITECTURES, MAX_GRID, MAX_THREADS, WARP

_ROW_PADDING_BYTES = 8


def is_ragged(dispatch: Dispatch) -> bool:
    operation, config = dispatch.operation, dispatch.config
    steps = config["kr"] * config.slices
    return bool(operation.m % config["wm"] or operation.n % config["wn"] or operation.k % steps)


def shared_bytes(dispatch: Dispatch) -> int:
    """An upper bound: a tile of each promoted input, with IREE's padding after each row."""
    operation, config = dispatch.operation, dispatch.config
    if not config.word("promote"):
        return 0

    def tile(lines: int, element: str, depth: int) -> int:
        return lines * depth * BYTES[element] + max(lines, depth) * _ROW_PADDING_BYTES

    inputs = sum(tile(config[side], operation.input_type, config["kr"]) for side in ("wm", "wn"))
    # A ragged result goes through shared memory too, to be stored in part.
    return inputs + is_ragged(dispatch) * tile(config["wm"], operation.result_type, config["wn"])


def limit_broken(arch: str, threads: int, shared: int) -> str:
    if threads > MAX_THREADS:
        return f"a workgroup may have at most {MAX_THREADS} threads, not {threads}"
    limit = ARCHITECTURES[arch].shared_bytes
    if shared > limit:
        return f"{arch} has {limit:,} bytes of shared memory for a workgroup, not {shared:,}"
    return ""


def broken_rule(dispatch: Dispatch, arch: str) -> str:
    """The first rule that the config breaks; empty when it is valid.

    A config may state `threads`, or split K among subgroups with `sk`, as hand-written ones do.
    """
    operation, config = dispatch.operation, dispatch.config
    if config.recipe not in ("simt", "mma"):
        return "CUDA has the recipes stock, simt and mma"
    rows, columns = inner_tile(config)
    if not all((config["wm"], config["wn"], config["kr"], rows, columns)):
        return "every tile size must be given"
    if config["wm"] % rows or config["wn"] % columns:
        return "the workgroup tile must be a whole number of subgroup or thread tiles"
    if config["sk"] > 1:
        return "subgroups must not split K, since nothing adds their sums up"
    needed = threads_of(config)
    threads = config["threads"] or needed
    if problem := limit_broken(arch, threads, shared_bytes(dispatch)):
        return problem
    if config.recipe == "mma" and (problem := _broken_mma_rule(dispatch, threads)):
        return problem
    if threads != needed:
        return f"the tiles need exactly {needed} threads to write all their output, not {threads}"
    if is_ragged(dispatch) and not config.word("promote"):
        return "tiles that do not divide the shape need promoted operands, which are padded"
    columns, rows = ceil_div(operation.n, config["wn"]), ceil_div(operation.m, config["wm"])
    grid = (columns, rows, operation.batch * config.slices)
    if any(count > limit for count, limit in zip(grid, MAX_GRID, strict=True)):
        return f"the grid {grid} is past the limit of {MAX_GRID}"
    return ""


def _broken_mma_rule(dispatch: Dispatch, threads: int) -> str:
    operation, config = dispatch.operation, dispatch.config
    if (operation.input_type, operation.result_type) not in MMA_TYPES:
        return "tensor cores take f16, f16:f32 or bf16:f32"
    if threads % WARP:
        return f"mma.sync needs whole warps of {WARP} threads, not {threads} threads"
    sizes = (config["sm"], config["sn"], config["kr"])
    if any(size % unit for size, unit in zip(sizes, MMA_SHAPE, strict=True)):
        return "subgroup and reduction tiles must be multiples of 16x8x16"
    if config.word("pipeline") not in ("tile_and_fuse", "vector_distribute"):
        return "the pipeline must be tile_and_fuse or vector_distribute"
    return ""
