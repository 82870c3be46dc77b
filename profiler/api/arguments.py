"""The arguments that the API's functions share."""

from collections.abc import Iterable
from typing import Any

from ..core.files import StrPath, Workspace
from ..executors.options import ExecutorOptions
from ..operations.base import Operation
from ..toolchain.compiler import CompileOptions

Operations = str | Operation | Iterable[str | Operation]


def named_operations(given: Operations) -> list[Operation]:
    several = [given] if isinstance(given, str | Operation) else given
    return [Operation.parse(each) if isinstance(each, str) else each for each in several]


def executor_options(
    generated_dir: StrPath, jobs: int | None, scheduler: str | None, **target_flags: Any
) -> ExecutorOptions:
    workspace = Workspace.under(generated_dir)
    return ExecutorOptions(workspace, target_flags, CompileOptions(jobs), scheduler)
