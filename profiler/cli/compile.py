from typing import Annotated

from typer import Exit, Option

from . import options as o
from .facility import Place


def compile_(
    place: Place,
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

    from ..steps.compile import source_groups
    from .compiling import compile_with_progress, open_manifest, print_kernel_tables
    from .console import note, record

    o.check_dialect(dialect)
    manifest, workspace = open_manifest(place, (kinds, patterns, ignored)), place.workspace
    logs = {d.name: workspace.folder(d.operation) / f"{d.config.name}.ir.log" for d in manifest}
    ir_log = (lambda program: logs[program.function]) if print_ir else None
    with place.open(manifest.target, force=force, ir_log=ir_log) as facility:
        compiler, commands = facility.compiler, {}
        if dry_run:
            for programs in source_groups(manifest, workspace):
                for dispatch, program in programs.items():
                    source = workspace.source(dispatch.operation)
                    output = source.with_name(f"{dispatch.config.name}.vmfb")
                    commands[dispatch.name] = compiler.command(source, program.flags, output)
                    print(f"# {dispatch.name}{' (cached)' if compiler.cached(program) else ''}")
                    print(shlex.join(commands[dispatch.name]))
            record(commands=commands)
            return
        builds, summary = compile_with_progress(manifest, workspace, compiler)
    record(
        results=[
            {
                "name": dispatch.name,
                "status": build.failure or "compiled",
                "reason": build.reason,
                **build.facts,
            }
            for dispatch, build in builds.items()
        ]
    )
    print_kernel_tables(manifest, builds)
    print(summary)
    if print_ir:
        print(f"The IR after each pass is in {workspace.manifest.parent}/*/*/*.ir.log")
    groups = manifest.by_operation().items()
    hopeless = [op for op, group in groups if all(builds[dispatch].failure for dispatch in group)]
    for operation in hopeless:
        note(f"failed: no config of {operation.name} compiles.")
    raise Exit(1 if hopeless else 0)
