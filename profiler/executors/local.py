"""Compiling and measuring on this machine. `cluster` subclasses the executor for Dask."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self, TypeVar

from ..backends.registry import runtime_for
from ..core.errors import ProfilerError
from ..core.files import Workspace
from ..core.target import Runtime, Target
from ..measure.runner import DEFAULT_TIMEOUT, Runner
from ..results.store import Setting, Store
from ..toolchain.compiler import CompileOptions, Compiler
from .session import Session, setting_of

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class RunOptions:
    """These options say how one command measures."""

    command: str
    cold: bool = False
    tags: Mapping[str, str] = field(default_factory=dict)
    timeout: float = DEFAULT_TIMEOUT


class Executor:
    def __init__(
        self, workspace: Workspace, target: Target, options: CompileOptions, device: str | None
    ) -> None:
        self.workspace, self.target, self._device = workspace, target, device
        self.compiler = Compiler(workspace.cache, target, options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    @cached_property
    def runtime(self) -> Runtime:
        """Say how to run the target, or refuse one that cannot run."""
        return runtime_for(self.target, self._device)

    def setting(self, run_options: RunOptions) -> Setting:
        return setting_of(self.compiler, self.runtime, run_options.cold)

    def setting_for_lookup(self, run_options: RunOptions) -> Setting:
        """Return the setting to look results up by, even for a target that cannot run here."""
        try:
            return self.setting(run_options)
        except ProfilerError:
            self.compiler.check_target()
            return setting_of(self.compiler, Runtime(self.target.driver, ""), run_options.cold)

    @contextmanager
    def session(self, run_options: RunOptions) -> Iterator[Session]:
        runner = Runner(self.runtime, cold=run_options.cold, timeout=run_options.timeout)
        with Store(self.workspace.store) as store, runner:
            run = store.begin_run(self.setting(run_options), run_options.command, run_options.tags)
            yield Session(self.compiler, runner, store, run)

    def each(
        self,
        run_options: RunOptions,
        work: Callable[[Session, Item], Result],
        items: Iterable[Item],
    ) -> Generator[Result, None, None]:
        """Yield each item's result in order. An item runs on one device, and may be restarted."""
        with self.session(run_options) as session:
            for item in items:
                yield work(session, item)
