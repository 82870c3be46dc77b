"""The dispatches of the models that were profiled or tuned last, so that `show` can find them."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ..core.errors import ProfilerError, quoted
from ..core.files import Workspace, temporary_folder, write_atomically
from ..core.json_text import read_json, validated
from ..core.program import Program
from ..core.target import Target
from ..generators.filters import matches
from ..toolchain.compiler import Compiler

_ONE_EXECUTABLE = "--compile-mode=hal-executable"


class ListedDispatch(BaseModel):
    name: str
    operation: str | None = None
    config: dict[str, int | str] | None = None
    nodes: list[str] = []
    count: int = 0
    total_ms: float | None = None


class ListedModel(BaseModel):
    name: str
    target: dict[str, Any]
    dispatches: list[ListedDispatch]
    source: str = ""
    """`source` is the MLIR, relative to the workspace. A bare module has none."""
    stamp: tuple[int, int] = (0, 0)
    flags: list[str] = []


class _Listing(BaseModel):
    models: list[ListedModel]


@dataclass(frozen=True)
class ModelKernel:
    model: ListedModel
    dispatch: ListedDispatch
    others: Sequence[str]
    """These dispatches compute the same operation, in less of the model's time."""

    @property
    def target(self) -> Target:
        return Target.from_dict(self.model.target)


def listed(
    workspace: Workspace,
    name: str,
    target: Target,
    dispatches: Sequence[dict[str, Any]],
    source: Path | None,
    flags: Sequence[str],
) -> ListedModel:
    rows = [ListedDispatch(**each) for each in dispatches]
    model = ListedModel(name=name, target=target.to_dict(), dispatches=rows, flags=list(flags))
    if source and source.is_file():
        model.source, model.stamp = os.path.relpath(source, workspace.root), _stamp(source)
    return model


def remember(workspace: Workspace, models: Sequence[ListedModel]) -> None:
    with suppress(ProfilerError, OSError):  # A folder that is read-only can still be profiled from.
        write_atomically(_path(workspace), _Listing(models=list(models)).model_dump_json())


def is_newer_than_store(workspace: Workspace) -> bool:
    files = (_path(workspace), workspace.store)
    listing, store = (path.stat().st_mtime_ns if path.is_file() else 0 for path in files)
    return listing >= store


def find_kernel(name: str, workspace: Workspace) -> ModelKernel | None:
    """Find a dispatch by its name or its operation's. A `*` may stand for any part of either."""
    path, wanted = _path(workspace), name.strip()
    models = validated(_Listing, read_json(path)).models if path.is_file() else []
    for model in reversed(models):
        found = [each for each in model.dispatches if wanted in (each.name, each.operation)]
        if not found and "*" in wanted:
            found = [
                each for each in model.dispatches if matches(wanted, each.operation or each.name)
            ]
        if found:
            return ModelKernel(model, found[0], [each.name for each in found[1:]])
    return None


def kernel_program(kernel: ModelKernel, workspace: Workspace, compiler: Compiler) -> Program:
    """Compile the model as far as its executables, and return the one that has this dispatch."""
    model, name = kernel.model, kernel.dispatch.name
    source = workspace.root / model.source
    if not model.source:
        raise ProfilerError(
            f"{quoted(name)} is in {model.name}, which holds no MLIR. Profile the model that it "
            "was built from, or its whole folder."
        )
    if not source.is_file() or _stamp(source) != model.stamp:
        raise ProfilerError(f"{model.name} has changed or moved. Run `profile-model` on it again.")
    export = re.compile(rf"hal\.executable\.export public @{re.escape(name)}\b")
    with temporary_folder() as folder:
        flags = [*model.flags, "--compile-to=executable-sources", "--emit-mlir-bytecode"]
        flags.append(f"--iree-hal-dump-executable-sources-to={folder / 'sources'}")
        problem = compiler.for_models().convert(source, flags, folder / "module.mlirbc")
        for text in map(Path.read_text, sorted(folder.glob("sources/*.mlir"))):
            if export.search(text):
                return Program(text, name, (*model.flags, _ONE_EXECUTABLE))
    raise ProfilerError(f"{model.name} no longer compiles to {quoted(name)}. {problem}".strip())


def _stamp(path: Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns


def _path(workspace: Workspace) -> Path:
    return workspace.root / "profiled" / "models.json"
