"""This machine's processor."""

import contextlib
import platform
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ...core.limits import usable_cpus

_CPUS = Path("/sys/devices/system/cpu")
_EFFICIENCY_CORES = Path("/sys/devices/cpu_atom/cpus")
# The features that change generated code. Others vary with microcode and would split the store.
_FEATURE_PREFIXES = ("avx", "fma", "f16c", "bmi", "amx", "asimd", "sve", "sme", "i8mm", "bf16")
TYPICAL_CACHES = (32 << 10, 512 << 10, 16 << 20)


@dataclass(frozen=True)
class Host:
    model: str
    features: tuple[str, ...]
    cache_bytes: tuple[int, ...]


@cache
def host() -> Host:
    if platform.system() == "Darwin":
        return _mac()
    fields: dict[str, str] = {}
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            name, _, value = line.partition(":")
            fields.setdefault(name.strip(), value.strip())
    model = fields.get("model name") or f"{platform.machine()} {fields.get('CPU part', '')}"
    if "cpu family" in fields:  # Virtual machines often give only the brand as the name.
        model += f" {fields['cpu family']}/{fields.get('model')}"
    flags = (fields.get("flags") or fields.get("Features", "")).split()
    features = sorted(
        flag for flag in flags if flag.startswith(_FEATURE_PREFIXES) and flag != "smep"
    )
    return Host(model.strip(), tuple(features), _linux_caches())


def timing_cpus(count: int) -> tuple[int, ...]:
    """Choose the cores to pin timing threads to.

    Distinct physical cores come first, and the fastest kind among them. High numbers are preferred,
    since low ones handle interrupts.
    """
    firsts: list[int] = []
    siblings: list[int] = []
    seen = set()
    for cpu in sorted(usable_cpus(), key=lambda cpu: (_speed_class(cpu), cpu), reverse=True):
        try:
            core = (_CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text()
        except OSError:
            core = str(cpu)
        (siblings if core in seen else firsts).append(cpu)
        seen.add(core)
    return tuple(sorted([*firsts, *siblings][:count]))


def _speed_class(cpu: int) -> int:
    """Intel lists its efficiency cores, and Arm gives each core a capacity."""
    with contextlib.suppress(OSError, ValueError):
        spans = [span.split("-") for span in _EFFICIENCY_CORES.read_text().split(",")]
        return 0 if any(int(span[0]) <= cpu <= int(span[-1]) for span in spans) else 1
    with contextlib.suppress(OSError, ValueError):
        return int((_CPUS / f"cpu{cpu}/cpu_capacity").read_text())
    return 0


def _linux_caches() -> tuple[int, ...]:
    sizes = {}
    for folder in _CPUS.glob(f"cpu{timing_cpus(1)[0]}/cache/index*"):
        with contextlib.suppress(OSError, ValueError):
            if (folder / "type").read_text().strip() != "Instruction":
                kibibytes = int((folder / "size").read_text().strip().removesuffix("K"))
                sizes[int((folder / "level").read_text())] = kibibytes << 10
    return tuple(sizes.get(level) or size for level, size in enumerate(TYPICAL_CACHES, 1))


def _mac() -> Host:
    def sysctl(name: str) -> str:
        return subprocess.run(["sysctl", "-n", name], capture_output=True, text=True).stdout.strip()

    names = ("hw.l1dcachesize", "hw.l2cachesize", "hw.l3cachesize")
    caches = (
        int(sysctl(name) or 0) or size for name, size in zip(names, TYPICAL_CACHES, strict=True)
    )
    features = ("asimd",) if platform.machine() == "arm64" else ("avx2", "fma")
    return Host(sysctl("machdep.cpu.brand_string"), features, tuple(caches))
