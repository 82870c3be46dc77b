"""The hardware that a dispatch is built for."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from .limits import usable_memory


@dataclass(frozen=True)
class Target:
    backend: str
    arch: str
    model: str = ""
    """The processor's name; empty when cross-compiling for a whole architecture."""
    features: tuple[str, ...] = ()
    threads: int = 1
    vector_bytes: int = 0
    vector_registers: int = 0
    cache_bytes: tuple[int, ...] = ()
    """Data caches, from level 1 outward."""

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
        """The runtime driver that it is timed with."""
        if self.backend != "cpu":
            return self.backend
        return "local-sync" if self.threads == 1 else "local-task"

    @property
    def allocator(self) -> str:
        """IREE's Vulkan driver fails under the caching allocator."""
        return "default" if self.backend == "vulkan" else "caching"

    @property
    def key(self) -> str:
        return hashlib.sha256(json.dumps(self.to_dict(), sort_keys=True).encode()).hexdigest()[:16]

    def __str__(self) -> str:
        details = [self.model] if self.model else []
        details += self.features if self.backend == "cuda" else ()
        if self.backend == "cpu":
            details.append(f"{self.threads} thread{'s' * (self.threads != 1)}")
        return f"{self.backend} {self.arch}" + (f" ({', '.join(details)})" if details else "")


@dataclass(frozen=True)
class Runtime:
    """How IREE's runtime is set up for a target on this machine."""

    driver: str
    device_name: str
    index: int = 0
    cpus: tuple[int, ...] = ()
    """The cores that timing threads are pinned to; empty for a GPU."""
    last_cache_bytes: int = 0
    pinned: bool = True
    library_aliases: tuple[tuple[str, str], ...] = ()
    """Names that the worker must find shared libraries under, and their real paths."""
    memory_bytes: int = field(default_factory=usable_memory)

    @property
    def device_flags(self) -> list[str]:
        """For IREE's own tools."""
        device = f"--device={self.driver}" + ("" if self.cpus else f"://{self.index}")
        return [device, *["--device_allocator=caching"] * self.caches_allocations, *self.flags]

    @property
    def caches_allocations(self) -> bool:
        return self.driver != "vulkan"

    @property
    def flags(self) -> list[str]:
        if self.driver == "cuda":  # Its own pool keeps nothing, so each call would allocate.
            return ["--cuda_async_allocations=false"]
        if self.driver != "local-task":
            return []
        if not self.pinned:
            return [f"--task_topology_group_count={len(self.cpus)}"]
        return [f"--task_topology_cpu_ids={','.join(map(str, self.cpus))}"]
