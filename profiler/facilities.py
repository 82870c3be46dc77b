"""Choosing between this machine and a cluster."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from .backends.registry import resolve_target
from .core.errors import require_extra
from .core.files import Workspace
from .core.target import Target
from .toolchain.compiler import CompileOptions
from .tuning.facility import Facility


def open_facility(
    scheduler: str | None,
    workspace: Workspace,
    flags: Mapping[str, Any],
    options: CompileOptions,
    target: Target | None = None,
    tell: Callable[[str], None] = warnings.warn,
) -> Facility:
    """`flags` name the target, unless a Manifest does."""
    if scheduler is None:
        return Facility(workspace, target or resolve_target(**flags), options, flags.get("device"))
    require_extra("cluster", "distributed")
    from .cluster.facility import Cluster

    return Cluster(scheduler, workspace, flags, target, options, tell)
