"""Where things are compiled and measured. This is one machine; `cluster` has a subclass."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self, TypeVar

from ..backends.registry import runtime_for
from ..core.files import Workspace
from ..core.target import Runtime, Target
from ..measure.runner import DEFAULT_TIMEOUT, Runner
from ..toolchain.compiler import CompileOptions, Compiler
from .laboratory import Laboratory, setting_of
from .store import Setting, Store

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Visit:
    """How one command measures."""

    command: str
    cold: bool = False
    tags: Mapping[str, str] = field(default_factory=dict)
    timeout: float = DEFAULT_TIMEOUT


class Facility:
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
        """Refuses a target that cannot run there."""
        return runtime_for(self.target, self._device)

    def setting(self, visit: Visit) -> Setting:
        return setting_of(self.compiler, self.runtime, visit.cold)

    @contextmanager
    def laboratory(self, visit: Visit) -> Iterator[Laboratory]:
        runner = Runner(self.runtime, cold=visit.cold, timeout=visit.timeout)
        with Store(self.workspace.store) as store, runner:
            run = store.begin_run(self.setting(visit), visit.command, visit.tags)
            yield Laboratory(self.compiler, runner, store, run)

    def each(
        self, visit: Visit, work: Callable[[Laboratory, Item], Result], items: Iterable[Item]
    ) -> Generator[Result, None, None]:
        """The results in order. Each item is measured on one device, and may be begun again."""
        with self.laboratory(visit) as laboratory:
            for item in items:
                yield work(laboratory, item)
