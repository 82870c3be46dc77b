"""From a Manifest to compiled kernels."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ..backends.registry import check_same_target
from ..core.errors import ProfilerError
from ..core.files import Workspace
from ..core.program import Program
from ..executors.options import ExecutorOptions
from ..generators.filters import Names
from ..manifest import Manifest
from ..recipes.config import Dispatch, symbol_for
from ..toolchain.cache import Build
from ..toolchain.compiler import Compiler, for_timing
from .sources import read_source

# Enough to fill batches and cores, and few enough to bound the memory that their text takes.
_OPERATIONS_AT_ONCE = 16


@dataclass(frozen=True)
class CompileResult:
    """This is the outcome of compiling one dispatch."""

    dispatch: Dispatch
    status: str
    """The status is `compiled`, `compile_failed` or `not_applied`."""
    reason: str
    was_cached: bool
    facts: Mapping[str, int]
    """These are the resources that a GPU kernel uses, as read from its code."""

    @property
    def failed(self) -> bool:
        return self.status != "compiled"


def open_manifest(
    options: ExecutorOptions, filters: tuple[Names, Names, Names], given: Manifest | None = None
) -> Manifest:
    """Filter the given Manifest, or else the stored one."""
    folder = options.workspace.root.parent
    if folder.is_file():
        raise ProfilerError(f"--generated-dir: {folder} is a file. Name a folder.")
    manifest = Manifest.load(folder) if given is None else given
    check_same_target(manifest.target, options.target_flags)
    return manifest.filter(*filters).with_defaults()


def build_commands(
    manifest: Manifest, workspace: Workspace, compiler: Compiler
) -> Iterator[tuple[Dispatch, list[str], bool]]:
    """Yield each dispatch, the command that would build it, and whether it is cached."""
    for programs in source_groups(manifest, workspace):
        for dispatch, program in programs.items():
            source = workspace.source(dispatch.operation)
            output = source.with_name(f"{dispatch.config.name}.vmfb")
            command = compiler.command(source, program.flags, output)
            yield dispatch, command, compiler.cached(program) is not None


def ir_logs(manifest: Manifest, workspace: Workspace) -> Callable[[Program], Path]:
    logs = {
        symbol_for(d.name): workspace.folder(d.operation) / f"{d.config.name}.ir.log"
        for d in manifest
    }
    return lambda program: logs[program.function]


def source_groups(manifest: Manifest, workspace: Workspace) -> Iterator[dict[Dispatch, Program]]:
    operations = iter(manifest.by_operation().values())
    while group := list(islice(operations, _OPERATIONS_AT_ONCE)):
        yield {
            dispatch: program
            for dispatches in group
            for dispatch, program in read_source(workspace, manifest.target, dispatches).items()
        }


def compile_manifest(
    manifest: Manifest, workspace: Workspace, compiler: Compiler
) -> Iterator[CompileResult]:
    compiler.check_target()
    for programs in source_groups(manifest, workspace):
        owners = {program: dispatch for dispatch, program in programs.items()}
        cached = {program for program in owners if compiler.cached(program)}
        builds: dict[Program, Build] = {}
        pairs = {half: program for program in owners for half in (program, for_timing(program))}
        for half, build in compiler.stream(list(pairs)):
            builds[half], program = build, pairs[half]
            plain, timed = builds.get(program), builds.get(for_timing(program))
            if plain and timed:
                outcome = timed if timed.failure and not plain.failure else plain
                status, was_cached = str(outcome.failure or "compiled"), program in cached
                yield CompileResult(
                    owners[program], status, outcome.reason, was_cached, outcome.facts
                )
