"""Choosing between this machine and a cluster."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..backends.registry import resolve_target
from ..core.errors import require_extra
from ..core.files import Workspace
from ..core.target import Target
from ..toolchain.compiler import CompileOptions
from .local import Executor


@dataclass(frozen=True)
class ExecutorOptions:
    workspace: Workspace
    target_flags: Mapping[str, Any]
    """These are the values of --device, --threads and the architecture flags, by Python name."""
    compiling: CompileOptions = field(default_factory=CompileOptions)
    scheduler: str | None = None
    tell: Callable[[str], None] = warnings.warn

    def open(self, target: Target | None = None, **compiling: Any) -> Executor:
        """Open an executor for `target` or else the flags'. `compiling` overrides options."""
        flags, options = self.target_flags, replace(self.compiling, **compiling)
        if self.scheduler is None:
            target = target or resolve_target(**flags)
            return Executor(self.workspace, target, options, flags.get("device"))
        require_extra("cluster", "distributed")
        from .cluster.executor import Cluster

        return Cluster(self.scheduler, self.workspace, flags, target, options, self.tell)
