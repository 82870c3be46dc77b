from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from . import kernelbench_options as k
from . import options as o


def convert(
    selectors: k.Selectors = None,
    kernelbench_dir: k.Checkout = Path(),
    levels: k.Levels = None,
    ignore: k.Ignore = None,
    ignore_file: k.IgnoreFile = None,
    dtype: k.Dtype = "f32",
    output_dir: Annotated[
        Path | None, Option(metavar="DIR", help="By default, generated/kernelbench.")
    ] = None,
    timeout: k.Timeout = 300,
    max_memory: k.MaxMemory = None,
    jobs: o.Jobs = None,
    bin_dir: o.BinDir = None,
    generated_dir: o.GeneratedDir = Path(),
) -> None:
    """Write each kernel as linalg MLIR, at its own sizes, with its weights as arguments.

    Example: dispatch-profiler kernelbench convert 2,17 --kernelbench-dir=KernelBench
    """
    from ..backends.registry import resolve_target
    from ..core.errors import counted
    from ..core.files import Workspace, write_atomically
    from ..toolchain.compiler import CompileOptions, Compiler
    from ..workflows.kernelbench.conversion import Converter
    from ..workflows.kernelbench.discovery import Checkout, ignored_selectors
    from ..workflows.kernelbench.spec import KernelSpec, Request, parse_dtype
    from .console import progress_bar, record

    k.require_packages()
    found = Checkout(kernelbench_dir).select(selectors or (), k.parse_levels(levels))
    ignored = ignored_selectors(ignore or (), ignore_file)
    files = [file for file in found if not any(map(file.matches, ignored))]
    requests = [Request(KernelSpec(file.path, file.name, parse_dtype(dtype))) for file in files]
    workspace = Workspace.under(generated_dir)
    folder = output_dir or workspace.root / "kernelbench"
    compiler = Compiler(
        workspace.cache, resolve_target("cpu"), CompileOptions(jobs, False, bin_dir)
    )
    failures, cached = {}, 0
    with (
        Converter(compiler, timeout, k.memory_bytes(max_memory)) as converter,
        progress_bar() as bar,
    ):
        outcomes = zip(files, converter.convert(requests), strict=True)
        for file, converted in bar.track(outcomes, len(files), description="Converting"):
            if isinstance(converted, str):
                failures[file.name] = converted
            else:
                write_atomically(folder / f"{file.name}.mlir", converted.mlir)
                cached += converted.was_cached
    record(
        output_dir=folder,
        converted=[f.name for f in files if f.name not in failures],
        failed=failures,
    )
    for name, reason in failures.items():
        print(f"FAILED {name}: {reason}")
    print(
        f"{len(files) - len(failures)} of {counted(len(files), 'kernel')} converted into {folder}: "
        f"{cached} cached, {len(failures)} failed, {len(found) - len(files)} ignored."
    )
    raise Exit(1 if failures else 0)
