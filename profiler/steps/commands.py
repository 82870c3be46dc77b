"""Scripts that rebuild and time a dispatch with IREE's own tools."""

import shlex
import sys

from ..core.files import Workspace, write_atomically
from ..core.operation import Operation
from ..core.target import Runtime
from ..manifest import Manifest
from ..toolchain.compiler import for_timing
from ..tuning.store import as_exported
from .compile import source_groups


def benchmark_flags(operation: Operation, runtime: Runtime) -> list[str]:
    """What iree-benchmark-module needs to time `main` as we do."""
    inputs = [
        f"--input={'x'.join(map(str, shape))}x{element}=1" for shape, element in operation.operands
    ]
    device = [f"--device={runtime.driver}://{runtime.index}"]
    if runtime.cpus:
        device = [f"--device={runtime.driver}", "--device_allocator=caching", *runtime.flags]
    return [*device, "--function=main", *inputs]


def save_commands(manifest: Manifest, workspace: Workspace, runtime: Runtime) -> None:
    # See without_preempting in measure/pinning.py.
    is_batch = runtime.driver == "local-task" and sys.platform == "linux"
    scheduling = ["chrt", "--batch", "0"] if is_batch else []
    for programs in source_groups(manifest, workspace):
        for dispatch, program in programs.items():
            folder, name = workspace.folder(dispatch.operation) / "commands", dispatch.config.name
            timing = benchmark_flags(dispatch.operation, runtime)
            timing += [f"--batch_size={program.repeats}"] if program.repeats > 1 else []
            commands = [
                ["iree-compile", f"{name}.mlir", *for_timing(program).flags, "-o", f"{name}.vmfb"],
                [*scheduling, "iree-benchmark-module", f"--module={name}.vmfb", *timing],
            ]
            lines = ["#!/bin/sh", "set -e", 'cd "$(dirname "$0")"', *map(shlex.join, commands)]
            write_atomically(folder / f"{name}.mlir", as_exported(program).mlir)
            write_atomically(folder / f"{name}.sh", "\n".join(lines) + "\n")
