from pathlib import Path
from typing import Annotated

from typer import Argument

from . import options as o


def show(
    name: Annotated[
        str,
        Argument(metavar="DISPATCH", help="Its name, a pattern, or an operation for its winner."),
    ],
    device: o.Device = None,
    cpu_arch: o.CpuArch = None,
    cuda_arch: o.CudaArch = None,
    threads: o.Threads = None,
    bin_dir: o.BinDir = None,
    timeout: o.CompileTimeout = 60,
    generated_dir: o.GeneratedDir = Path(),
) -> None:
    """Explain one dispatch: its knobs, its inner loop, how to reproduce it, and all its code.

    Example: dispatch-profiler show matmul_256x256x256_f32
    """
    import shlex

    from ..core.files import Workspace
    from ..core.program import Status
    from ..core.target import Runtime
    from ..recipes.base import explain
    from ..toolchain.compiler import CompileOptions, Compiler
    from ..workflows.commands import save_script
    from ..workflows.show import find, inner_loop, machine_code
    from .console import print_table, record

    workspace = Workspace.under(generated_dir)
    flags = {"device": device, "cpu_arch": cpu_arch, "cuda_arch": cuda_arch, "threads": threads}
    found, program = find(name, workspace, flags)
    dispatch, target, measurement = found.dispatch, found.target, found.measurement
    compiler = Compiler(workspace.cache, target, CompileOptions(bin_dir=bin_dir, timeout=timeout))
    listing, problem = machine_code(program, compiler)
    # The script is for any machine of the target's kind, so it pins no cores.
    cpus = tuple(range(target.threads)) if target.backend == "cpu" else ()
    is_wrong = bool(measurement and measurement.status == Status.WRONG)
    runtime = Runtime(target.driver, "", 0, cpus, pinned=False)
    script = save_script(dispatch, program, workspace, runtime, is_wrong=is_wrong)
    commands = script.read_text().splitlines()[3:]
    outcome = "not measured yet"
    if measurement and measurement.seconds:
        gflops = dispatch.operation.gflops(measurement.seconds)
        speed = f"{measurement.seconds * 1e3:.4f} ms, {gflops:.1f} GFLOP/s"
        outcome = f"{measurement.status}, {speed}"
        if found.is_winner:
            outcome += ", the winner"
    elif measurement:
        outcome = f"{measurement.status}: {measurement.reason}".removesuffix(": ")
    print(f"{dispatch.name}\n")
    facts = [("IREE", compiler.installation.version), ("result", outcome), *explain(dispatch)]
    print_table(("target", str(target)), facts, left=2)
    loop = inner_loop(listing)
    if loop:
        print(f"\n## Inner loop\n\n{loop}")
    print(f"\n## Reproduce\n\ncd {shlex.quote(str(script.parent))}\n" + "\n".join(commands))
    print(f"\n## MLIR\n\n{program.mlir}\n## {'PTX' if target.backend == 'cuda' else 'Assembly'}\n")
    print(f"None: {problem}" if problem else listing)
    record(inner_loop=loop)
    record(name=dispatch.name, target=target.to_dict(), knobs=dict(explain(dispatch)))
    record(
        result=measurement and measurement.named().to_dict(),
        folder=script.parent,
        commands=commands,
    )
    record(mlir=program.mlir, compile_flags=program.flags, assembly=listing, problem=problem)
