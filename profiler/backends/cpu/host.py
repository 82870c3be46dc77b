"""This machine's processor."""

import contextlib
import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ...core.limits import usable_cpus
from ...runtime.processor import processor, sysctl

_CPUS = Path("/sys/devices/system/cpu")
_EFFICIENCY_CORES = Path("/sys/devices/cpu_atom/cpus")
TYPICAL_CACHES = (32 << 10, 512 << 10, 16 << 20)


@dataclass(frozen=True)
class Host:
    model: str
    features: tuple[str, ...]
    cache_bytes: tuple[int, ...]


@cache
def host() -> Host:
    caches = _mac_caches() if platform.system() == "Darwin" else _linux_caches()
    return Host(processor().model, processor().features, caches)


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


def _mac_caches() -> tuple[int, ...]:
    names = ("hw.l1dcachesize", "hw.l2cachesize", "hw.l3cachesize")
    pairs = zip(names, TYPICAL_CACHES, strict=True)
    return tuple(int(sysctl(name) or 0) or typical for name, typical in pairs)
