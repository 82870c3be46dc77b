"""Vulkan, through SPIR-V: f32 only, within the limits that every device has."""

from collections.abc import Iterable
from itertools import product

from ..core.arithmetic import ceil_div
from ..core.config import Config, Dispatch
from ..core.errors import ProfilerError, unknown
from ..core.gpu_tiles import slice_length, threads_of
from ..core.operation import Operation
from ..core.target import Runtime, Target
from .base import Backend, Candidate

_MAX_THREADS, _MAX_SHARED_BYTES, _MAX_WORKGROUPS = 128, 16 << 10, 65535
# Vulkan cannot be asked for it; few GPUs have more.
_ASSUMED_CACHE_BYTES = 64 << 20


class VulkanBackend(Backend):
    default_suite = "smoke"
    default_max_configs = 4

    def arch_name(self, text: str) -> str:
        if text != "spirv":
            raise unknown("Vulkan architecture", text, ["spirv"])
        return text

    def target(self, arch: str | None, threads: int | None, index: int) -> Target:
        return Target("vulkan", "spirv")

    def target_flags(self, target: Target) -> list[str]:
        return ["--iree-hal-target-device=vulkan"]

    def runtime(self, target: Target, index: int) -> Runtime:
        import iree.runtime

        try:
            devices = iree.runtime.get_driver("vulkan").query_available_devices()
        except (RuntimeError, ValueError):
            devices = []
        if index >= len(devices):
            raise ProfilerError(
                f"there is no Vulkan device {index}; {len(devices)} were found. Install a driver "
                "(Mesa's lavapipe needs no GPU), or use --device=cpu."
            )
        return Runtime("vulkan", devices[index]["name"], index, (), _ASSUMED_CACHE_BYTES)

    def space(self, operation: Operation, target: Target, slices: int) -> Iterable[Candidate]:
        if operation.input_type != "f32":
            raise ProfilerError(f"Vulkan runs only f32, not {operation.name}. Use --dtype=f32.")
        if slices > 1:  # IREE's SPIR-V pipelines cannot lower a split reduction.
            return
        for wm, wn, tm, kr in product((16, 32, 64), (16, 32, 64), (2, 4, 8), (8, 16, 32)):
            config = Config.of("spirv", wm=wm, wn=wn, tm=tm, tn=4, kr=kr)
            threads, staged = threads_of(config), (wm + wn) * kr * 4
            grid = (ceil_div(operation.m, wm), ceil_div(operation.n, wn), operation.batch)
            # The threads copy both tiles together, four floats each at a time.
            copies_evenly = min(wm, wn) * kr % (4 * threads) == 0
            fits = staged <= _MAX_SHARED_BYTES * 3 // 4 and max(grid) <= _MAX_WORKGROUPS
            if 32 <= threads <= _MAX_THREADS and copies_evenly and fits:
                steps = slice_length(Dispatch(operation, config)) // kr
                step = wm * wn * kr * (1 + 1 / tm) + 4 * staged + 2000
                yield Candidate(config, grid[0] * grid[1] * grid[2] * steps * step)

    def repeats(self, operation: Operation) -> int:
        return 8 if operation.flops < 1e9 else 2
