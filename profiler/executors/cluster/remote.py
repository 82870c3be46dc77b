"""The compiler and the runner, with their work done by Dask's workers."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from ...core.errors import ProfilerError
from ...core.files import write_atomically
from ...core.program import Program
from ...core.target import Runtime
from ...measure.kernel import Kernel, Rival
from ...measure.runner import Runner
from ...measure.timing import Timing
from ...toolchain.cache import Build
from ...toolchain.compiler import CompileOptions, Compiler
from ...toolchain.installation import Installation
from . import tasks
from .connection import Connection
from .roster import Roster

ATTEMPTS = 3


class RemoteCompiler(Compiler):
    """Workers compile. Batching, retries and the cache stay in the client."""

    def __init__(
        self, cache: Path, options: CompileOptions, connection: Connection, roster: Roster
    ) -> None:
        super().__init__(cache, roster.target, options)
        self._connection, self._roster = connection, roster
        self.installation = Installation(Path("iree-compile"), str(roster.iree), str(roster.iree))
        if options.jobs in (None, -1):
            self.jobs = sum(roster.compilers.values()) or 1

    def check_target(self) -> None:
        """Check nothing, since the roster admits only workers that can compile for the target."""

    def lock(self, *, exclusive: bool) -> AbstractContextManager[None]:
        return nullcontext()  # Each task locks its own host.

    def convert(self, source: Path, flags: Sequence[str], output: Path) -> str:
        """Convert in the client, since that is where models are rewritten."""
        return Compiler(self.cache.folder, self.target, self.options).convert(source, flags, output)

    def compile_batch(self, batch: list[Program], folder: Path) -> dict[Program, Build]:
        model, timeout = batch[0].file and batch[0].file.read_bytes(), self.options.timeout
        workers = self._roster.compilers
        for _ in range(ATTEMPTS):
            try:
                builds, module = self._connection.call(
                    workers or self._roster.live_compilers(),
                    *(tasks.compile_batch, batch, model, self.target, timeout),
                    on_device=False,
                )
            except tasks.SessionLostError:
                workers = self._roster.live_compilers()
                continue
            for name in {build.module for build in builds if build.module}:
                write_atomically(self.cache.folder / Path(name).name, module)
            return dict(zip(batch, builds, strict=True))
        raise ProfilerError(f"{ATTEMPTS} workers were lost while compiling {batch[0].function}.")


class RemoteRunner(Runner):
    """This runner uses one worker. A race is one task, so no round waits for the network."""

    is_local = False

    def __init__(
        self, connection: Connection, address: str, runtime: Runtime, cold: bool, timeout: float
    ) -> None:
        super().__init__(runtime, cold=cold, timeout=timeout)
        self._connection, self._address, self._key = connection, address, uuid.uuid4().hex
        self._sent: set[Path] = set()

    def close(self) -> None:
        self._connection.ask_briefly(self._address, tasks.close_session, self._key)

    def prepare(self, *, cases: bool = False) -> None:
        self._remotely("prepare", [], cases=cases)

    def verify(self, rival: Rival, timeout: float | None = None) -> str:
        return str(self._remotely("verify", [rival], rival, timeout))

    def sample(self, rival: Rival, launches: int, **keywords: Any) -> float:
        return float(self._remotely("sample", [rival], rival, launches, **keywords))

    def call(self, kernel: Kernel, arrays: list[Any], constants: Sequence[int] = ()) -> list[Any]:
        return list(self._remotely("call", [kernel], kernel, arrays, constants))

    def perform(
        self,
        timer: Callable[..., None],
        timings: Sequence[Timing],
        on_round: Callable[[], None] | None = None,
    ) -> None:
        before = max((len(timing.samples) for timing in timings), default=0)
        timed = self._remotely(
            "perform", [timing.rival for timing in timings], timer, list(timings)
        )
        for timing, copy in zip(timings, timed, strict=True):
            vars(timing).update(vars(copy), rival=timing.rival)
        for _ in range(before, max((len(timing.samples) for timing in timings), default=0)):
            if on_round:
                on_round()

    def _remotely(
        self, method: str, rivals: Sequence[Rival], *arguments: Any, **keywords: Any
    ) -> Any:
        if not self._is_open:
            self._task(tasks.open_session, self.runtime, self.cold, self.timeout)
            self._is_open = True
        new = {rival.module for rival in rivals if isinstance(rival, Kernel)} - self._sent
        modules = {path.name: path.read_bytes() for path in new}
        workload = None if self._is_loaded else self._workload
        self._sent, self._is_loaded = self._sent | new, True
        return self._task(tasks.call_runner, modules, workload, method, arguments, keywords)

    def _task(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._connection.call(
            [self._address], function, self._key, *arguments, on_device=True
        )
