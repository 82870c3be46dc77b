"""From a Manifest to compiled kernels."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from ..core.config import Dispatch
from ..core.files import Workspace
from ..core.program import Program
from ..manifest import Manifest
from ..toolchain.cache import Build
from ..toolchain.compiler import Compiler, for_timing
from .sources import read_source

# Enough to fill batches and cores, and few enough to bound the memory that their text takes.
_OPERATIONS_AT_ONCE = 16


@dataclass(frozen=True)
class Compiled:
    dispatch: Dispatch
    build: Build
    was_cached: bool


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
) -> Iterator[Compiled]:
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
                yield Compiled(owners[program], outcome, program in cached)
