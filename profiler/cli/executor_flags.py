"""The flags that say where and how things are compiled and measured."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from . import options as o

if TYPE_CHECKING:
    from ..executors.options import ExecutorOptions


@dataclass(frozen=True)
class ExecutorFlags:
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

    def options(self) -> "ExecutorOptions":
        from ..core.files import Workspace
        from ..executors.options import ExecutorOptions
        from ..toolchain.compiler import CompileOptions
        from .console import note

        if self.scheduler:  # Dask logs tracebacks for what we tell in a line.
            logging.disable()
        names = ("device", "cpu_arch", "cuda_arch", "threads")
        on_command = note if self.verbose else None
        return ExecutorOptions(
            Workspace.under(self.generated_dir),
            {name: getattr(self, name) for name in names},
            CompileOptions(self.jobs, False, self.bin_dir, self.timeout, on_command=on_command),
            self.scheduler,
            note,
        )
