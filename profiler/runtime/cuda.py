"""Asking NVIDIA's driver what GPUs there are. IREE lists `cuda` even when there is no driver."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .errors import ProfilerError

HOPPER_ONLY = "sm_90a"
"""A target with this feature may use wgmma, so its code runs on no later GPU."""
TENSOR_MAPS = "ptx85"
"""A further feature of sm_90a: its code may build tensor maps, which needs a driver of CUDA 12.5.
PTX has had them since 8.3, but earlier drivers misread their strides."""
TENSOR_MAPS_DRIVER = 12050
# The driver compiles an older architecture's PTX for these, and its limits hold on them.
STAND_INS = {
    "sm_87": "sm_86",
    "sm_100": "sm_90",
    "sm_101": "sm_90",
    "sm_103": "sm_90",
    "sm_110": "sm_90",
    "sm_121": "sm_120",
}
_L2_BYTES, _MAJOR, _MINOR = 38, 75, 76  # CUdevice_attribute
_NO_DEVICE = 100  # CUresult


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: str
    l2_bytes: int


@dataclass(frozen=True)
class Driver:
    gpus: tuple[Gpu, ...] = ()
    library: str = ""
    version: int = 0
    """The CUDA version that it supports, such as 12050 for 12.5."""
    problem: str = ""
    """If there are no GPUs, this says why."""


@cache
def driver() -> Driver:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Driver(problem="no NVIDIA driver was found (libcuda.so.1 does not load)")
    count = ctypes.c_int()
    status = library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count))
    if status not in (0, _NO_DEVICE):
        return Driver(problem=f"the NVIDIA driver does not start (CUDA error {status})")
    if not count.value:
        return Driver(problem="the NVIDIA driver sees no GPU")
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    gpus = tuple(_describe(library, index) for index in range(count.value))
    return Driver(gpus, _loaded_path(), version.value)


def gpu_for(arch: str, features: Sequence[str], index: int) -> Gpu:
    """Return the GPU at `index`, or refuse it if it cannot run code for this architecture."""
    found = driver()
    if not found.gpus:
        raise ProfilerError(
            f"cannot run CUDA kernels: {found.problem}. `generate` and `compile` work here; "
            "copy generated/ to a machine with a GPU to profile it, or use --device=cpu."
        )
    if index >= len(found.gpus):
        names = ", ".join(f"cuda:{i} ({gpu.name})" for i, gpu in enumerate(found.gpus))
        raise ProfilerError(f"there is no cuda:{index}. Choose from: {names}.")
    gpu = found.gpus[index]
    is_past_hopper = HOPPER_ONLY in features and gpu.arch != "sm_90"
    if STAND_INS.get(gpu.arch, gpu.arch) != arch or is_past_hopper:
        raise ProfilerError(
            f"the target is {HOPPER_ONLY if is_past_hopper else arch}, and "
            f"cuda:{index} ({gpu.name}) is {gpu.arch}. "
            f"Generate again with --cuda-arch={gpu.arch}."
        )
    if TENSOR_MAPS in features and found.version < TENSOR_MAPS_DRIVER:
        raise ProfilerError(
            f"{HOPPER_ONLY}+{TENSOR_MAPS} needs a driver of CUDA 12.5, and this one has "
            f"{found.version // 1000}.{found.version % 1000 // 10}. "
            f"Update it, or build again with --cuda-arch={HOPPER_ONLY}."
        )
    return gpu


def library_aliases() -> tuple[tuple[str, str], ...]:
    """IREE loads the unversioned name, which only a development kit provides, often as a stub."""
    return (("libcuda.so", driver().library),) if driver().library else ()


def _describe(library: ctypes.CDLL, index: int) -> Gpu:
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    library.cuDeviceGet(ctypes.byref(device), index)
    library.cuDeviceGetName(name, len(name), device)

    def attribute(which: int) -> int:
        value = ctypes.c_int()
        library.cuDeviceGetAttribute(ctypes.byref(value), which, device)
        return value.value

    arch = f"sm_{attribute(_MAJOR)}{attribute(_MINOR)}"
    return Gpu(name.value.decode(errors="replace"), arch, attribute(_L2_BYTES))


def _loaded_path() -> str:
    paths = (line.split(None, 5)[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    return next((path for path in paths if Path(path).name.startswith("libcuda.so")), "")
