"""Hopper's `wgmma`: four warps multiply 64 rows straight from swizzled shared memory."""

from ...core.elements import BYTES
from ...emitters.builder import Index
from ...emitters.loops import Values
from ...emitters.ptx import Ptx, registers
from .staging import PANEL_BYTES, STEP_BYTES, Side

WARPGROUP_ROWS, WARPGROUP_THREADS = 64, 128
SWIZZLE_BYTES = 8 * PANEL_BYTES
"""The swizzle repeats after eight rows, and a tile must start where it does."""


def multiply_tiles(
    code: Ptx, sides: tuple[Side, Side], stage: Index, warpgroup: Index, accumulators: Values
) -> Values:
    """Start adding a warpgroup's share of one stage's product, as one group of instructions."""
    lhs, rhs = sides
    count = len(accumulators)
    own_rows = WARPGROUP_ROWS if lhs.is_along_k else lhs.tile_depth
    tiles = stage + warpgroup * (own_rows * PANEL_BYTES), stage + lhs.tile_bytes
    if lhs.element == "i8":
        shape, options = f"m64n{2 * count}k32.s32.s8.s8", "1"
    else:
        shape = f"m64n{2 * count}k16.f32.{lhs.element}.{lhs.element}"
        # They are scale-d, scale-a, scale-b, transpose-a and transpose-b.
        options = f"1, 1, 1, {int(not lhs.is_along_k)}, {int(not rhs.is_along_k)}"
    text = (
        f"wgmma.mma_async.sync.aligned.{shape} "
        f"{registers(0, count)}, ${2 * count}, ${2 * count + 1}, {options};"
    )
    # The accumulators pass through the fence, so that nothing writes them after it.
    accumulators = code.asm("wgmma.fence.sync.aligned;", count, accumulators, tied=count)
    for step in range(lhs.tile_depth * BYTES[lhs.element] // STEP_BYTES):
        descriptors = [_descriptor(code, *each, step) for each in zip(sides, tiles, strict=True)]
        accumulators = code.asm(text, count, accumulators, descriptors, tied=count)
    code.asm("wgmma.commit_group.sync.aligned;")
    return accumulators


def wait_for_previous_stage(code: Ptx) -> None:
    code.asm("wgmma.wait_group.sync.aligned 1;")


def wait_for_accumulators(code: Ptx, accumulators: Values) -> Values:
    """The accumulators pass through the wait, so that nothing reads them before it."""
    count = len(accumulators)
    return code.asm("wgmma.wait_group.sync.aligned 0;", count, accumulators, tied=count)


def _descriptor(code: Ptx, side: Side, tile: Index, step: int) -> str:
    """Build wgmma's matrix descriptor.

    In units of 16 bytes it holds the start address, the leading byte offset and the stride byte
    offset. Its top bits select the 128-byte swizzle.
    """
    panel_bytes = side.tile_shape[0] * PANEL_BYTES
    if side.is_along_k:
        panel, within = divmod(step * STEP_BYTES, PANEL_BYTES)
        offset, leading = panel * panel_bytes + within, 1
    else:
        offset, leading = step * 16 * PANEL_BYTES, panel_bytes // 16
    # In a cluster, an address's high bits hold the workgroup's rank.
    low = code.remainder(code.divide(tile, 16), 1 << 14) + (offset // 16 + (leading << 16))
    high = code.constant("layout", f"{1 << 62 | SWIZZLE_BYTES // 16 << 32} : i64")
    return code.value("descriptor", f"arith.ori {code.widened(low)}, {high} : i64")
