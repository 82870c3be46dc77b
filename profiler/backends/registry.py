"""Choosing a backend and a target."""

from collections.abc import Mapping

from ..core.errors import ProfilerError, unknown
from ..core.target import Runtime, Target
from ..runtime.options import split_device
from .base import Backend
from .cpu.backend import CpuBackend
from .cuda.backend import CudaBackend, has_usable_gpu
from .vulkan import VulkanBackend

BACKENDS: dict[str, Backend] = {
    "cpu": CpuBackend(),
    "cuda": CudaBackend(),
    "vulkan": VulkanBackend(),
}

TargetFlags = Mapping[str, str | int | None]
"""Values of --device, --threads and the architecture flags, by their Python names."""


def backend_of(target: Target) -> Backend:
    if target.backend not in BACKENDS:
        raise unknown("device", target.backend, BACKENDS)
    return BACKENDS[target.backend]


def parse_device(device: str) -> tuple[str, int]:
    """Split `cuda:1` into a backend's name and an index."""
    return split_device(device, BACKENDS)


def resolve_target(
    device: str | None = None,
    *,
    cpu_arch: str | None = None,
    cuda_arch: str | None = None,
    threads: int | None = None,
) -> Target:
    """Without a device: the one that the other flags imply, else a usable GPU, else the CPU."""
    if device is None:
        implies_cpu = cpu_arch is not None or threads is not None
        device = (
            "cuda" if cuda_arch is not None or (not implies_cpu and has_usable_gpu()) else "cpu"
        )
    name, index = parse_device(device)
    archs = {"cpu": cpu_arch, "cuda": cuda_arch}
    foreign = [f"--{other}-arch" for other, arch in archs.items() if arch and other != name]
    foreign += ["--threads"] if name != "cpu" and threads not in (None, 1) else []
    if foreign:
        raise ProfilerError(f"{foreign[0]} does not apply to --device={name}. Drop one of them.")
    return BACKENDS[name].target(archs.get(name), threads, index)


def conflicts(target: Target, flags: TargetFlags) -> list[str]:
    """The flags, as typed, that name another target."""
    backend = backend_of(target)

    def agrees(flag: str, value: str | int) -> bool:
        if flag == "device":
            return parse_device(str(value))[0] == target.backend
        if flag == "threads":
            return value == target.threads
        return flag == f"{target.backend}_arch" and backend.arch_name(str(value)) == target.arch

    return [
        f"--{flag.replace('_', '-')}={value}"
        for flag, value in flags.items()
        if value is not None and not agrees(flag, value)
    ]


def check_same_target(target: Target, flags: TargetFlags) -> None:
    if wrong := " ".join(conflicts(target, flags)):
        raise ProfilerError(
            f"the Manifest is for {target}, which {wrong} contradicts. Drop that, or run "
            "`generate` with it."
        )


def runtime_for(target: Target, device: str | None) -> Runtime:
    return backend_of(target).runtime(target, parse_device(device)[1] if device else 0)
