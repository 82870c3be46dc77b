import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from . import options as o

if TYPE_CHECKING:
    from ..core.files import Workspace
    from ..core.program import Program
    from ..toolchain.compiler import CompileOptions, Compiler
    from ..workflows.model_kernels import ModelKernel


def show(
    name: Annotated[
        str,
        Argument(
            metavar="DISPATCH",
            help="Its name, a pattern, an operation, or a name that profile-model printed.",
        ),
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
    from ..core.errors import ProfilerError
    from ..core.files import Workspace
    from ..core.program import Status
    from ..core.target import Runtime
    from ..recipes.base import explain
    from ..toolchain.compiler import CompileOptions, Compiler
    from ..workflows.commands import save_script
    from ..workflows.model_kernels import find_kernel, is_newer_than_store
    from ..workflows.show import find
    from .console import record

    workspace = Workspace.under(generated_dir)
    flags = {"device": device, "cpu_arch": cpu_arch, "cuda_arch": cuda_arch, "threads": threads}
    options = CompileOptions(bin_dir=bin_dir, timeout=timeout)
    # A name that both have means the one that was measured last.
    in_model = find_kernel(name, workspace)
    if in_model and is_newer_than_store(workspace):
        return _show_model_kernel(in_model, workspace, options)
    try:
        found, program = find(name, workspace, flags)
    except ProfilerError:
        if not in_model:
            raise
        return _show_model_kernel(in_model, workspace, options)
    dispatch, target, measurement = found.dispatch, found.target, found.measurement
    compiler = Compiler(workspace.cache, target, options)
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
    facts = [("result", outcome), *explain(dispatch)]
    _print(dispatch.name, facts, program, compiler, script.parent, commands)
    record(knobs=dict(explain(dispatch)), result=measurement and measurement.named().to_dict())
    return None


def _show_model_kernel(
    kernel: "ModelKernel", workspace: "Workspace", options: "CompileOptions"
) -> None:
    from ..core.files import write_atomically
    from ..operations.base import Operation
    from ..recipes.base import explain
    from ..recipes.config import Config, Dispatch
    from ..toolchain.compiler import Compiler
    from ..workflows.model_kernels import kernel_program
    from .console import record

    compiler, row = Compiler(workspace.cache, kernel.target, options), kernel.dispatch
    program, folder = kernel_program(kernel, workspace, compiler), workspace.root / "profiled"
    write_atomically(folder / "kernel.mlir", program.mlir)
    command = shlex.join(["iree-compile", "kernel.mlir", *program.flags, "-o", "kernel.bin"])
    knobs = []
    if row.operation and row.config:
        knobs = list(
            explain(Dispatch(Operation.parse(row.operation), Config.from_dict(row.config)))
        )
    facts = [
        ("model", kernel.model.name),
        ("name", row.operation or ""),
        ("nodes", ", ".join(row.nodes)),
        ("result", f"{row.total_ms:.4f} ms, for {row.count} in a call" if row.total_ms else ""),
        *(("also", name) for name in kernel.others),
    ]
    _print(row.name, [*(f for f in facts if f[1]), *knobs], program, compiler, folder, [command])
    record(knobs=dict(knobs), result=None, model=kernel.model.name, dispatch=row.model_dump())


def _print(
    name: str,
    facts: Sequence[tuple[str, str]],
    program: "Program",
    compiler: "Compiler",
    folder: Path,
    commands: Sequence[str],
) -> None:
    from ..workflows.show import inner_loop, machine_code
    from .console import print_table, record

    target, (listing, problem) = compiler.target, machine_code(program, compiler)
    print(f"{name}\n")
    print_table(("target", str(target)), [("IREE", compiler.installation.version), *facts], left=2)
    if loop := inner_loop(listing):
        print(f"\n## Inner loop\n\n{loop}")
    print(f"\n## Reproduce\n\ncd {shlex.quote(str(folder))}\n" + "\n".join(commands))
    print(f"\n## MLIR\n\n{program.mlir}\n## {'PTX' if target.backend == 'cuda' else 'Assembly'}\n")
    print(f"None: {problem}" if problem else listing)
    record(inner_loop=loop, name=name, target=target.to_dict(), folder=folder, commands=commands)
    record(mlir=program.mlir, compile_flags=program.flags, assembly=listing, problem=problem)
