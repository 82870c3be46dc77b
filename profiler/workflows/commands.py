"""Scripts that rebuild, check and time a dispatch with IREE's own tools."""

import re
import shlex
import sys
from pathlib import Path

from ..core.arrays import NUMPY_TYPES
from ..core.files import Workspace, write_atomically
from ..core.program import PREPARED, Program
from ..core.sizes import Shape, largest, variables_of
from ..core.target import Runtime
from ..emitters.builder import signless
from ..manifest import Manifest
from ..operations.base import Operation
from ..operations.cases import Case
from ..recipes.config import Dispatch
from ..results.store import as_exported
from ..toolchain.compiler import for_timing
from .compile import source_groups


def _typed(shape: Shape, element: str) -> str:
    return "x".join([*map(str, largest(shape)), signless(element)])


def benchmark_flags(operation: Operation, runtime: Runtime, mlir: str = "") -> list[str]:
    """Return the flags with which iree-benchmark-module times an exported program as we do."""
    function, inputs = "main", [_typed(*operand) for operand in operation.operands]
    if prepared := re.search(rf"func\.func @(main{PREPARED})\((.*?)\)", mlir):
        ranged = (
            text
            for text, each in zip(inputs, operation.arguments, strict=True)
            if variables_of(each.shape)
        )
        types = re.findall(r"tensor<(.*?)>", prepared[2])
        function, inputs = prepared[1], [next(ranged) if "?" in each else each for each in types]
    return [*runtime.device_flags, f"--function={function}", *(f"--input={i}=1" for i in inputs)]


def save_commands(manifest: Manifest, workspace: Workspace, runtime: Runtime) -> None:
    for programs in source_groups(manifest, workspace):
        for dispatch, program in programs.items():
            save_script(dispatch, program, workspace, runtime)


def save_script(
    dispatch: Dispatch,
    program: Program,
    workspace: Workspace,
    runtime: Runtime,
    *,
    is_wrong: bool = False,
) -> Path:
    """Write a script that times the dispatch, or that checks its results if it `is_wrong`."""
    folder, name = workspace.folder(dispatch.operation) / "commands", dispatch.config.name
    module, flags = f"--module={name}.vmfb", (program if is_wrong else for_timing(program)).flags
    if is_wrong:
        checks = enumerate(dispatch.operation.cases())
        flag_sets = (_save_case(dispatch.operation, c, folder, f"{name}.{n}") for n, c in checks)
        runs = [["iree-run-module", module, *runtime.device_flags, *own] for own in flag_sets]
    else:
        # See without_preempting in runtime/options.py.
        is_batch = runtime.driver == "local-task" and sys.platform == "linux"
        run = ["chrt", "--batch", "0"] if is_batch else []
        timing = benchmark_flags(dispatch.operation, runtime, as_exported(program).mlir)
        run += ["iree-benchmark-module", module, *timing]
        run += [f"--batch_size={program.repeats}"] if program.repeats > 1 else []
        runs = [run]
    commands = [["iree-compile", f"{name}.mlir", *flags, "-o", f"{name}.vmfb"], *runs]
    lines = ["#!/bin/sh", "set -e", 'cd "$(dirname "$0")"', *map(shlex.join, commands)]
    write_atomically(folder / f"{name}.mlir", as_exported(program).mlir)
    write_atomically(folder / f"{name}.sh", "\n".join(lines) + "\n")
    return folder / f"{name}.sh"


def _save_case(operation: Operation, case: Case, folder: Path, stem: str) -> list[str]:
    flags = ["--function=main"]
    kinds = [*operation.operands, *((each.shape, each.element) for each in operation.outputs)]
    for index, (array, (shape, element)) in enumerate(
        zip([*case.inputs, *case.expected], kinds, strict=True)
    ):
        name = f"{stem}.{index}.bin"
        write_atomically(folder / name, array.astype(NUMPY_TYPES[element]).tobytes())
        role = "input" if index < len(case.inputs) else "expected_output"
        flags.append(f"--{role}={_typed(shape, element)}=@{name}")
    if bound := case.tolerance + 2 * case.relative * float(abs(case.expected[0]).max()):
        flags.append(f"--expected_{operation.outputs[0].element}_threshold={bound:.3g}")
    return flags
