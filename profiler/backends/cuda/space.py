"""Configs of the `simt` and `mma` recipes, and the model that ranks them."""

from collections.abc import Iterator, Sequence
from itertools import product

from ...core.arithmetic import ceil_div
from ...core.config import Config, Dispatch
from ...core.dtypes import BYTES
from ...core.gpu_tiles import inner_tile, slice_length, threads_of
from ...core.operation import Operation
from ..base import Candidate
from .architectures import ARCHITECTURES, MAX_REGISTERS, WARP, Architecture
from .rules import broken_rule, shared_bytes

_GLOBAL_LATENCY = 600
_GLOBAL_BYTES_A_CYCLE, _SHARED_BYTES_A_CYCLE = 32, 128
_BARRIER_CYCLES, _LAUNCH_CYCLES = 30, 4000


def cuda_space(operation: Operation, arch: str, slices: int) -> Iterator[Candidate]:
    for config in (*_simt(operation, slices), *_mma(operation, slices)):
        dispatch = Dispatch(operation, config.but(slices=slices * (slices > 1)))
        if broken_rule(dispatch, arch):
            continue
        if cycles := _cycles(dispatch, ARCHITECTURES[arch]):
            yield Candidate(dispatch.config, cycles)


def _covering(size: int, choices: Sequence[int]) -> list[int]:
    """The choices up to the first that covers `size`; a larger one would add only padding."""
    return [choice for choice in choices if choice == choices[0] or choice < 2 * size]


def _simt(operation: Operation, slices: int) -> Iterator[Config]:
    def sides(size: int) -> list[int]:
        return _covering(size, (1, 2, 4, 8, 16, 32, 64, 128, 256))[-5:]

    depths = _covering(ceil_div(operation.k, slices), (1, 2, 4, 8, 16, 32, 64))[-4:]
    for wm, wn, tm, tn in product(sides(operation.m), sides(operation.n), *[(1, 2, 4, 8)] * 2):
        threads = (wm // tm) * (wn // tn)
        is_square_enough = max(tm, tn) <= 2 * min(tm, tn) or min(wm, wn) < 16
        if min(WARP, wm * wn) <= threads <= 512 and is_square_enough:
            if threads < WARP and (wm < operation.m or wn < operation.n):
                continue
            for kr, promote in product(depths, ("both", "")):
                yield Config.of("simt", wm=wm, wn=wn, tm=tm, tn=tn, kr=kr, promote=promote)


def _mma(operation: Operation, slices: int) -> Iterator[Config]:
    rows, columns = (_covering(size, (16, 32, 64, 128, 256)) for size in (operation.m, operation.n))
    depths = _covering(ceil_div(operation.k, slices), (16, 32, 64, 128))
    for wm, wn, sm, sn in product(rows, columns, *[(16, 32, 64)] * 2):
        if 1 <= (wm // sm) * (wn // sn) <= 16:
            for kr, pipeline in product(depths, ("tile_and_fuse", "vector_distribute")):
                tiles = {"wm": wm, "wn": wn, "sm": sm, "sn": sn, "kr": kr}
                yield Config.of("mma", **tiles, pipeline=pipeline, promote="both")


def _cycles(dispatch: Dispatch, architecture: Architecture) -> float | None:
    """None for a config that would not fit in the registers."""
    operation, config = dispatch.operation, dispatch.config
    wm, wn, kr, threads = config["wm"], config["wn"], config["kr"], threads_of(config)
    (rows, columns), is_mma = inner_tile(config), config.recipe == "mma"
    element, total = BYTES[operation.input_type], BYTES[operation.result_type]
    owners = threads // WARP if is_mma else threads

    staged = (wm + wn) * kr * element
    fragments = (rows + columns) * (32 * element / WARP if is_mma else 4 * max(element, 4))
    registers = 32 + int(wm * wn * total / threads + fragments + staged / threads) // 4
    resident = architecture.resident_workgroups(threads, shared_bytes(dispatch), registers)
    if registers > MAX_REGISTERS or not resident:
        return None

    rate = architecture.mma_rate if is_mma else architecture.simt_rate * min(1, threads / WARP)
    reads: float = owners * (rows + columns) * kr * element
    # Threads of a warp share SIMT reads; without ldmatrix, mma fragments are read in small pieces.
    reads *= 2 if is_mma else 0.4 if config.word("promote") else 1.6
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
    return cycles + _LAUNCH_CYCLES * (2 if config.slices > 1 else 1)
