"""The limits of each supported GPU architecture."""

import re
from dataclasses import dataclass

from ...core.arithmetic import ceil_div, round_up
from ...core.errors import ProfilerError, quoted
from ...runtime.cuda import STAND_INS, TENSOR_MAPS

WARP = 32
MAX_THREADS = 1024
MAX_REGISTERS = 255
REGISTERS_AN_SM = 65536
_RESERVED_SHARED_BYTES = 1024


@dataclass(frozen=True)
class Architecture:
    shared_bytes: int
    """The most that one workgroup may have. IREE 3.14 believes sm_86 has sm_80's."""
    warps: int
    workgroups: int
    """The most warps and workgroups that one SM holds at once."""
    typical_sms: int
    simt_rate: int
    mma_rate: int
    """Multiply-adds in one cycle of one SM. These three only rank configs."""

    def resident_workgroups(self, threads: int, shared_bytes: int, registers: int) -> int:
        warps = ceil_div(threads, WARP)
        # Each of an SM's four schedulers has a quarter of the registers.
        warps_by_registers = REGISTERS_AN_SM // 4 // round_up(max(registers, 1) * WARP, 256) * 4
        return min(
            self.workgroups,
            min(self.warps, warps_by_registers) // warps,
            (self.shared_bytes + _RESERVED_SHARED_BYTES)
            // round_up(shared_bytes + _RESERVED_SHARED_BYTES, 128),
        )

    def occupancy_percent(self, threads: int, shared_bytes: int, registers: int) -> int:
        resident = self.resident_workgroups(threads, shared_bytes, registers)
        return round(100 * resident * ceil_div(threads, WARP) / self.warps)


ARCHITECTURES = {
    "sm_80": Architecture(163 << 10, 64, 32, 108, 64, 1024),
    "sm_86": Architecture(99 << 10, 48, 16, 84, 128, 512),
    "sm_89": Architecture(99 << 10, 48, 24, 128, 128, 512),
    "sm_90": Architecture(227 << 10, 64, 32, 132, 128, 1024),
    "sm_120": Architecture(99 << 10, 48, 24, 170, 128, 512),
}


def supported_name(text: str) -> str:
    """The architecture to build for, given a name such as `sm_90`, `sm90a` or `9.0`."""
    plain = text.strip().lower().replace(f"90a+{TENSOR_MAPS}", "90a")
    match = re.fullmatch(r"(?:sm|compute)?_?([0-9]{1,2})\.?([0-9])[af]?", plain)
    name = f"sm_{match[1]}{match[2]}" if match else text
    name = STAND_INS.get(name, name)
    if name not in ARCHITECTURES:
        raise ProfilerError(
            f"the CUDA architecture {quoted(name)} is not supported. "
            f"Choose from: {', '.join([*ARCHITECTURES, *STAND_INS])}."
        )
    return name


def limit_broken(arch: str, threads: int, shared: int) -> str:
    if threads > MAX_THREADS:
        return f"a workgroup may have at most {MAX_THREADS} threads, not {threads}"
    limit = ARCHITECTURES[arch].shared_bytes
    if shared > limit:
        return f"{arch} has {limit:,} bytes of shared memory for a workgroup, not {shared:,}"
    return ""
