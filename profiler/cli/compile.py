from typing import Annotated

from typer import Exit, Option

from . import options as o
from .executor_flags import ExecutorFlags


def compile_(
    executor_flags: ExecutorFlags,
    kinds: o.Kinds = None,
    patterns: o.Patterns = None,
    ignored: o.Ignored = None,
    force: o.ForceCompile = False,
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
    default_config: o.DefaultConfig = False,
    dialect: o.Dialect = "linalg",
) -> None:
    """Compile the Manifest's dispatches.

    Example: dispatch-profiler compile -j 2 --op-kind=matmul
    """
    import shlex

    from ..workflows.compile import build_commands, compile_manifest, ir_logs, open_manifest
    from .compiling import print_kernel_tables, with_progress
    from .console import note, record

    o.check_dialect(dialect)
    options = executor_flags.options()
    manifest, workspace = open_manifest(options, (kinds, patterns, ignored)), options.workspace
    ir_log = ir_logs(manifest, workspace) if print_ir else None
    with options.open(manifest.target, force=force, ir_log=ir_log) as executor:
        if dry_run:
            commands = list(build_commands(manifest, workspace, executor.compiler))
            for dispatch, command, is_cached in commands:
                print(f"# {dispatch.name}{' (cached)' if is_cached else ''}\n{shlex.join(command)}")
            record(commands={dispatch.name: command for dispatch, command, _ in commands})
            return
        results = compile_manifest(manifest, workspace, executor.compiler)
        builds, summary = with_progress(results, len(manifest))
    record(
        results=[
            {"name": dispatch.name, "status": each.status, "reason": each.reason, **each.facts}
            for dispatch, each in builds.items()
        ]
    )
    print_kernel_tables(manifest, builds)
    print(summary)
    if print_ir:
        print(f"The IR after each pass is in {workspace.manifest.parent}/*/*/*.ir.log")
    groups = manifest.by_operation().items()
    hopeless = [op for op, group in groups if all(builds[dispatch].failed for dispatch in group)]
    for operation in hopeless:
        note(f"failed: no config of {operation.name} compiles.")
    raise Exit(1 if hopeless else 0)
