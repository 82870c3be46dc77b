"""Finding one dispatch by its name, and what the compiler makes of it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..backends.registry import TargetFlags, conflicts
from ..core.errors import ProfilerError, quoted
from ..core.files import Workspace, temporary_folder
from ..core.program import Program
from ..core.target import Target
from ..generators.filters import Filter
from ..manifest import Manifest
from ..measure.measurement import Measurement
from ..operations.base import Operation
from ..recipes.config import Dispatch
from ..recipes.programs import program_for
from ..results.store import Store, as_exported
from ..results.winners import best_of, exportable
from ..toolchain.compiler import Compiler
from .sources import read_source

_MULTIPLICATION = re.compile(r"fma|fml|madd|dp(?:bus|wss)d|sdot|mma|\bmla|mul[a-z]{0,2}[sd]\b")
_LISTINGS = (".s", ".ptx", ".spirv.mlir")


@dataclass(frozen=True)
class Found:
    dispatch: Dispatch
    target: Target
    measurement: Measurement | None = None
    is_winner: bool = False
    program_key: str = ""


def find(name: str, workspace: Workspace, flags: TargetFlags) -> tuple[Found, Program]:
    """Find a dispatch by its name, by a pattern that only it matches, or as an operation's
    winner."""
    wanted, mark, label = name.strip().lower().partition("_tile_config_")
    try:
        wanted = Operation.parse(wanted).name
    except ProfilerError:
        wanted = wanted.strip()
    known: dict[str, Found] = {}
    for each in _known(workspace, flags):
        known.setdefault(each.dispatch.name, each)
    if not known:
        raise ProfilerError(
            f"{workspace.root} has no such dispatches. Run `generate` or `tune` first."
        )
    selection = Filter(patterns=(wanted + mark + label,))
    exact = [
        each
        for own, each in known.items()
        if own == selection.patterns[0]
        or (not mark and each.is_winner and each.dispatch.operation.name == wanted)
    ]
    matching = exact[:1] or [each for each in known.values() if selection.accepts(each.dispatch)]
    if not matching:
        raise selection.nothing_matches(list(known))
    if len(matching) > 1:
        some = "".join(f"\n  {each.dispatch.name}" for each in matching[:8])
        raise ProfilerError(
            f"{quoted(name)} matches {len(matching)} dispatches. Name one, such as:{some}"
        )
    return matching[0], as_exported(_program(matching[0], workspace))


def _known(workspace: Workspace, flags: TargetFlags) -> Iterator[Found]:
    """Yield every known dispatch, the most recently measured first."""
    if workspace.store.is_file():
        with Store(workspace.store) as store:
            for setting in (s for s in store.settings() if not conflicts(s.target, flags)):
                for operation in store.operations(setting.key):
                    records = store.records(setting.key, operation)
                    winner = best_of(exportable(records))
                    for each in [*filter(None, [winner]), *reversed(records)]:
                        measurement = each.measurement
                        yield Found(
                            measurement.dispatch,
                            setting.target,
                            measurement,
                            each is winner,
                            each.program,
                        )
    if workspace.manifest.is_file():
        manifest = Manifest.load(workspace.manifest)
        if not conflicts(manifest.target, flags):
            yield from (Found(dispatch, manifest.target) for dispatch in manifest)


def _program(found: Found, workspace: Workspace) -> Program:
    if not found.measurement:
        return read_source(workspace, found.target, [found.dispatch])[found.dispatch]
    with Store(workspace.store) as store:
        stored = store.program(found.program_key)
    return stored or program_for(found.dispatch, found.target)


def machine_code(program: Program, compiler: Compiler) -> tuple[str, str]:
    """Return the assembly or PTX, and the reason if there is none."""
    with temporary_folder() as name:
        source, dumps = Path(name, "main.mlir"), Path(name, "dumps")
        source.write_text(program.mlir)
        flags = [
            *program.flags,
            *(
                f"--iree-hal-dump-executable-{kind}-to={dumps}"
                for kind in ("intermediates", "binaries")
            ),
        ]
        try:
            compiler.check_target()
            problem = compiler.convert(source, flags, Path(name, "main.vmfb"))
        except ProfilerError as error:
            problem = str(error)
        files = sorted(file for file in dumps.glob("*") if file.name.endswith(_LISTINGS))
        return "\n".join(_instructions(file.read_text(errors="replace")) for file in files), problem


def inner_loop(listing: str) -> str:
    """Return the innermost loop that has the most multiplications."""
    lines, labels, loops, last_end = listing.splitlines(), dict[str, int](), [], -1
    for place, line in enumerate(lines):
        words = line.replace(";", "").split() or [""]
        if words[0].endswith(":"):
            labels[words[0][:-1]] = place
        elif labels.get(words[-1], -1) > last_end:
            loops.append("\n".join(lines[labels[words[-1]] : place + 1]))
            last_end = place
    return max(loops, key=lambda loop: len(_MULTIPLICATION.findall(loop)), default="").expandtabs()


def _instructions(listing: str) -> str:
    """Strip debug information, and the library routines that IREE links into everything."""
    kept, is_code = [], True
    for line in listing.splitlines():
        word = line.strip()
        if word.startswith((".section", ".text")):
            is_code = ".text" in word and (word == ".text" or "_dispatch_" in word)
        elif is_code and not word.startswith(
            (".loc", ".cfi", ".file", ".Ltmp", ".Lfunc", ".p2align")
        ):
            kept.append(line)
    return "\n".join(kept)
