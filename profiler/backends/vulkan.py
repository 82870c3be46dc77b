"""Vulkan, through SPIR-V: f32 only, within the limits that every device has."""

from collections.abc import Iterable

from ..core.errors import ProfilerError, unknown
from ..core.target import Runtime, Target
from ..runtime.vulkan import vulkan_device_name
from .base import Backend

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
        return Runtime("vulkan", vulkan_device_name(index), index, (), _ASSUMED_CACHE_BYTES)

    def check_elements(self, name: str, elements: Iterable[str]) -> None:
        if set(elements) != {"f32"}:
            raise ProfilerError(f"Vulkan runs only f32, not {name}. Use --dtype=f32.")

    def repeats(self, flops: int, size_bytes: int) -> int:
        return 8 if flops < 1e9 else 2
