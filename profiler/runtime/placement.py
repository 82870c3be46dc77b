"""Choosing the build that this machine runs best, and the device that runs it."""

from .cpu_features import needed_by, this_cpu
from .cuda import gpu_for, library_aliases
from .description import DescribedBuild, DescribedTarget
from .errors import ProfilerError, quoted, unknown
from .files import mapped
from .folder import OutputFolder
from .limits import usable_cpu_count
from .options import MAX_THREADS, DeviceOptions, cpu_driver, split_device
from .vulkan import vulkan_device_name

_BACKENDS = ("cpu", "cuda", "vulkan")


def best_build(folder: OutputFolder) -> DescribedBuild:
    """Of the builds that this CPU runs, pick by the widest vectors and then the most features."""
    if folder.description.target.backend != "cpu":
        return folder.description
    runnable, refusals = [], []
    for build in folder.description.builds:
        needed = needed_by(mapped(folder.files_of(build).module))
        if needed and (lacking := this_cpu().lacks(needed)):
            refusals.append(f"{', '.join(lacking)} for the {build.target.arch} build")
        else:
            rank = build.target.vector_bytes, len(needed.features) if needed else 0
            runnable.append((rank, build))
    if not runnable:
        raise ProfilerError(
            f"{folder.path}: this CPU lacks {'; and '.join(refusals)}. Run tune-model with a "
            "--cpu-arch that it has, or on this machine."
        )
    return max(runnable, key=lambda pair: pair[0])[1]


def device_for(target: DescribedTarget, device: str | None, threads: int | None) -> DeviceOptions:
    index = split_device(device, _BACKENDS)[1] if device else 0
    if target.backend not in _BACKENDS:
        raise unknown("device", target.backend, _BACKENDS)
    if target.backend == "cpu":
        count = _thread_count(target, threads)
        return DeviceOptions(cpu_driver(count), threads=count)
    if threads not in (None, 1):
        raise ProfilerError(f"threads does not apply to a {target.backend} build. Drop it.")
    if target.backend == "cuda":
        gpu_for(target.arch or "", target.features, index)
        return DeviceOptions("cuda", index, library_aliases=library_aliases())
    vulkan_device_name(index)
    return DeviceOptions("vulkan", index)


def _thread_count(target: DescribedTarget, threads: int | None) -> int:
    if threads is None:
        return max(1, min(target.threads, usable_cpu_count(), MAX_THREADS))
    if isinstance(threads, bool) or threads not in range(1, MAX_THREADS + 1):
        raise ProfilerError(f"threads must be from 1 to {MAX_THREADS}, not {quoted(threads)}.")
    return int(threads)
