"""The .mlir file of each operation. It is what gets compiled, so an edit to it is measured."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace

from ..core.errors import ProfilerError
from ..core.files import Workspace, read_text, write_atomically
from ..core.program import Program
from ..core.target import Target
from ..recipes.config import Dispatch
from ..recipes.programs import program_for

_SECTION = re.compile(r"^// dispatch: ([\w.-]+)\r?\n(?:// flags: .*\n)?", re.MULTILINE)
_MAX_BYTES = 1 << 30


def write_source(workspace: Workspace, target: Target, dispatches: Sequence[Dispatch]) -> None:
    operation = dispatches[0].operation
    sections = [
        f"// dispatch: {program.function}\n// flags: {shlex.join(program.flags)}\n{program.mlir}"
        for program in (program_for(dispatch, target) for dispatch in dispatches)
    ]
    header = f"// {operation.name}: one function for each dispatch.\n"
    write_atomically(workspace.source(operation), "\n".join([header, *sections]))


def read_source(
    workspace: Workspace, target: Target, dispatches: Sequence[Dispatch]
) -> dict[Dispatch, Program]:
    """Read the programs of one operation's dispatches."""
    programs = {dispatch: program_for(dispatch, target) for dispatch in dispatches}
    path = workspace.source(dispatches[0].operation)
    if not path.exists():
        return programs
    _, *parts = _SECTION.split(read_text(path, _MAX_BYTES))
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    if not sections:
        raise ProfilerError(
            f"{path} has no `// dispatch:` sections. Run `dispatch-profiler generate` again."
        )
    for dispatch, program in programs.items():
        if program.function not in sections:  # It was added to the Manifest from Python.
            continue
        mlir = sections[program.function].rstrip() + "\n"
        # An edit may have changed the tiles, and then the old ones are not to be looked for.
        evidence = [text for text in program.evidence if text in mlir or text not in program.mlir]
        programs[dispatch] = replace(program, mlir=mlir, evidence=tuple(evidence))
    return programs
