from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from . import options as o


def compile_(
    kinds: o.Kinds = None,
    patterns: o.Patterns = None,
    ignored: o.Ignored = None,
    jobs: o.Jobs = None,
    force: o.ForceCompile = False,
    bin_dir: o.BinDir = None,
    timeout: o.CompileTimeout = 60,
    print_ir: Annotated[
        bool,
        Option(
            "--mlir-print-ir-after-all",
            help="Keep each dispatch's IR after every pass, in a log beside its source.",
        ),
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print what would be compiled, and how.")
    ] = False,
    device: o.Device = None,
    cpu_arch: o.CpuArch = None,
    cuda_arch: o.CudaArch = None,
    use_mma_sync: o.UseMmaSync = False,
    threads: o.Threads = None,
    generated_dir: o.GeneratedDir = Path(),
    default_config: o.DefaultConfig = False,
    dialect: o.Dialect = "linalg",
    verbose: o.Verbose = False,
) -> None:
    """Compile the Manifest's dispatches.

    Example: dispatch-profiler compile -j 2 --op-kind=matmul
    """
    import shlex

    from ..core.files import Workspace
    from ..steps.compile import source_groups
    from ..toolchain.compiler import CompileOptions, Compiler
    from .compiling import compile_with_progress, open_manifest, print_kernel_tables
    from .console import note

    o.check_dialect(dialect)
    filters = (kinds, patterns, ignored)
    manifest = open_manifest(
        generated_dir,
        filters,
        device=device,
        cpu_arch=cpu_arch,
        cuda_arch=cuda_arch,
        threads=threads,
    )
    workspace = Workspace.under(generated_dir)
    logs = {d.name: workspace.folder(d.operation) / f"{d.config.name}.ir.log" for d in manifest}
    ir_log = (lambda program: logs[program.function]) if print_ir else None
    options = CompileOptions(jobs, force, bin_dir, timeout, ir_log, note if verbose else None)
    compiler = Compiler(workspace.cache, manifest.target, options)
    if dry_run:
        for programs in source_groups(manifest, workspace):
            for dispatch, program in programs.items():
                print(f"# {dispatch.name}{' (cached)' if compiler.cached(program) else ''}")
                source = workspace.source(dispatch.operation)
                output = source.with_name(f"{dispatch.config.name}.vmfb")
                print(shlex.join(compiler.command(source, program.flags, output)))
        return
    builds, summary = compile_with_progress(manifest, workspace, compiler)
    print_kernel_tables(manifest, builds)
    print(summary)
    if print_ir:
        print(f"The IR after each pass is in {workspace.manifest.parent}/*/*/*.ir.log")
    groups = manifest.by_operation().items()
    hopeless = [op for op, group in groups if all(builds[dispatch].failure for dispatch in group)]
    for operation in hopeless:
        note(f"failed: no config of {operation.name} compiles.")
    raise Exit(1 if hopeless else 0)
