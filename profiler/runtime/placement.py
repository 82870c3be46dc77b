"""Choosing the device that runs a build, and refusing a build that this machine cannot run."""

from .cuda import gpu_for, library_aliases
from .description import DescribedTarget
from .errors import unknown
from .options import DeviceOptions, cpu_driver, split_device
from .processor import check_runnable, check_same_processor
from .vulkan import vulkan_device_name

_BACKENDS = ("cpu", "cuda", "vulkan")


def device_for(target: DescribedTarget, device: str | None) -> DeviceOptions:
    index = split_device(device, _BACKENDS)[1] if device else 0
    if target.backend == "cpu":
        if target.arch == "host" and target.model:
            check_same_processor(target.model, target.features)
        check_runnable(target.arch or "host", target.features, target.threads)
        return DeviceOptions(cpu_driver(target.threads), threads=target.threads)
    if target.backend == "cuda":
        gpu_for(target.arch or "", target.features, index)
        return DeviceOptions("cuda", index, library_aliases=library_aliases())
    if target.backend == "vulkan":
        vulkan_device_name(index)
        return DeviceOptions("vulkan", index)
    raise unknown("device", target.backend, _BACKENDS)
