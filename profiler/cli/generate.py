from pathlib import Path
from typing import Annotated

from typer import Option

from . import options as o


def generate(
    operations: o.Operations = None,
    suite: o.Suite = None,
    problem_m: o.ProblemM = None,
    problem_n: o.ProblemN = None,
    problem_k: o.ProblemK = None,
    problem_batch: o.ProblemBatch = None,
    dtype: o.Dtype = None,
    layout: o.Layout = None,
    slices: o.Slices = None,
    kinds: o.Kinds = None,
    patterns: o.Patterns = None,
    ignored: o.Ignored = None,
    device: o.Device = None,
    cpu_arch: o.CpuArch = None,
    cuda_arch: o.CudaArch = None,
    use_mma_sync: o.UseMmaSync = False,
    threads: o.Threads = None,
    max_configs: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Configs to keep for an operation, besides IREE's own."),
    ] = None,
    generated_dir: o.GeneratedDir = Path(),
    default_config: o.DefaultConfig = False,
    dialect: o.Dialect = "linalg",
    verbose: Annotated[bool, Option("--verbose", help="List every dispatch.")] = False,
) -> None:
    """Write MLIR for each operation and config, and a Manifest of them.

    Example: dispatch-profiler generate --problem-m=128:1025:128 --problem-n=512 --problem-k=768
    """
    from ..backends.registry import resolve_target
    from ..core.errors import counted
    from ..core.files import Workspace
    from ..generators.filters import Filter
    from ..generators.problems import Shapes
    from ..operations.base import Operation
    from ..workflows.generate import build_manifest, write
    from .console import record

    o.check_dialect(dialect)
    target = resolve_target(device, cpu_arch=cpu_arch, cuda_arch=cuda_arch, threads=threads)
    named = [Operation.parse(name) for name in operations or ()]
    sizes = (problem_m, problem_n, problem_k, problem_batch)
    shapes = Shapes(suite, *sizes, dtype, layout, slices, named)
    manifest = build_manifest(shapes, target, Filter.parse(kinds, patterns, ignored), max_configs)
    write(manifest, generated_dir)
    groups = manifest.by_operation()
    record(
        target=target.to_dict(),
        operations={op.name: [d.name for d in ds] for op, ds in groups.items()},
    )
    for operation, dispatches in groups.items():
        print(f"{operation.name}: {counted(len(dispatches), 'dispatch')}")
        for dispatch in dispatches if verbose else ():
            print(f"  {dispatch.name}")
    print(
        f"Generated {counted(len(manifest), 'dispatch')} of "
        f"{counted(len(groups), 'operation')} for {target} in "
        f"{Workspace.under(generated_dir).root}"
    )
