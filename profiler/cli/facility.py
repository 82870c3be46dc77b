"""The flags that say where and how things are compiled and measured."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import options as o

if TYPE_CHECKING:
    from ..core.files import Workspace
    from ..core.target import Target
    from ..tuning.facility import Facility


@dataclass(frozen=True)
class Place:
    device: o.Device = None
    cpu_arch: o.CpuArch = None
    cuda_arch: o.CudaArch = None
    use_mma_sync: o.UseMmaSync = False
    threads: o.Threads = None
    scheduler: o.Scheduler = None
    jobs: o.Jobs = None
    bin_dir: o.BinDir = None
    timeout: o.CompileTimeout = 60
    generated_dir: o.GeneratedDir = Path()
    verbose: o.Verbose = False

    @property
    def target_flags(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("device", "cpu_arch", "cuda_arch", "threads")
        }

    @property
    def workspace(self) -> "Workspace":
        from ..core.files import Workspace

        return Workspace.under(self.generated_dir)

    def open(self, target: "Target | None" = None, **options: Any) -> "Facility":
        """`target` is a Manifest's, and `options` are more of the compiler's."""
        from ..facilities import open_facility
        from ..toolchain.compiler import CompileOptions
        from .console import note

        if self.scheduler:  # Dask logs tracebacks for what we tell in a line.
            logging.disable()
        on_command = note if self.verbose else None
        compiling = CompileOptions(
            self.jobs, bin_dir=self.bin_dir, timeout=self.timeout, on_command=on_command, **options
        )
        return open_facility(
            self.scheduler, self.workspace, self.target_flags, compiling, target, note
        )
