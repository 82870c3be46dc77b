"""Asking NVIDIA's driver what GPUs there are. IREE lists `cuda` even when there is no driver."""

import ctypes
from dataclasses import dataclass
from functools import cache
from pathlib import Path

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
    problem: str = ""
    """Why there are no GPUs."""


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
    return Driver(tuple(_describe(library, index) for index in range(count.value)), _loaded_path())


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
