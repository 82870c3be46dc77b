"""The hardware that a dispatch is built for."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from ..runtime.options import DeviceOptions, cpu_driver
from .errors import counted
from .limits import usable_memory


@dataclass(frozen=True)
class Target:
    backend: str
    arch: str
    model: str = ""
    """This is the processor's name, or empty when cross-compiling for a whole architecture."""
    features: tuple[str, ...] = ()
    threads: int = 1
    vector_bytes: int = 0
    vector_registers: int = 0
    cache_bytes: tuple[int, ...] = ()
    """The data caches are listed from level 1 outward."""

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Target":
        known = {name: data[name] for name in cls.__dataclass_fields__ if name in data}
        for name in ("features", "cache_bytes"):
            known[name] = tuple(known.get(name, ()))
        return cls(**known)

    def to_dict(self) -> dict[str, Any]:
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in asdict(self).items()
        }

    @property
    def driver(self) -> str:
        """Name the IREE driver that runs this target."""
        if self.backend != "cpu":
            return self.backend
        return cpu_driver(self.threads)

    @property
    def allocator(self) -> str:
        return "caching" if DeviceOptions(self.driver).caches_allocations else "default"

    @property
    def key(self) -> str:
        return hashlib.sha256(json.dumps(self.to_dict(), sort_keys=True).encode()).hexdigest()[:16]

    def __str__(self) -> str:
        details = [self.model] if self.model else []
        details += self.features if self.backend == "cuda" else ()
        if self.backend == "cpu":
            details.append(counted(self.threads, "thread"))
        return f"{self.backend} {self.arch}" + (f" ({', '.join(details)})" if details else "")


@dataclass(frozen=True)
class Runtime:
    """This says how IREE's runtime is set up for a target on this machine."""

    driver: str
    device_name: str
    index: int = 0
    cpus: tuple[int, ...] = ()
    """Timing threads are pinned to these cores. There are none for a GPU."""
    last_cache_bytes: int = 0
    pinned: bool = True
    library_aliases: tuple[tuple[str, str], ...] = ()
    """Each pair is a name that IREE loads a shared library by, and the library's real path."""
    memory_bytes: int = field(default_factory=usable_memory)

    @property
    def options(self) -> DeviceOptions:
        pinned = self.cpus if self.pinned else ()
        threads = len(self.cpus) or 1
        return DeviceOptions(self.driver, self.index, threads, pinned, self.library_aliases)

    @property
    def device_flags(self) -> list[str]:
        """Return the flags that make IREE's own tools use this set-up."""
        flags = [f"--device={self.driver}" + ("" if self.cpus else f"://{self.index}")]
        if self.options.caches_allocations:
            flags.append("--device_allocator=caching")
        return flags + self.options.flags
