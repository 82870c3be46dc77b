"""A Dask cluster, in the place of this machine."""

import time
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

from ...core.arithmetic import ceil_div
from ...core.errors import ProfilerError
from ...core.files import Workspace
from ...core.target import Runtime, Target
from ...results.store import Run, Store
from ...toolchain.compiler import CompileOptions
from ..local import Executor, Item, Result, RunOptions
from ..session import Session
from .connection import Connection
from .remote import ATTEMPTS, RemoteCompiler, RemoteRunner
from .roster import Roster
from .tasks import SessionLostError


class Cluster(Executor):
    def __init__(
        self,
        address: str,
        workspace: Workspace,
        flags: Mapping[str, Any],
        target: Target | None,
        options: CompileOptions,
        tell: Callable[[str], None],
    ) -> None:
        """Without `target`, use the one that the flags name on most of the workers that measure."""
        if options.bin_dir or options.ir_log:
            raise ProfilerError(
                "--iree-bin-dir and --mlir-print-ir-after-all work only on this machine. "
                "Drop them, or --scheduler."
            )
        self._connection, self._tell = Connection(address), tell
        try:
            self._roster = Roster(self._connection, flags, target, tell)
            self.workspace, self.target = workspace, self._roster.target
            self.compiler = RemoteCompiler(workspace.cache, options, self._connection, self._roster)
        except BaseException:
            self._connection.close()
            raise
        self._idle: list[tuple[RemoteRunner, str]] = []

    def __exit__(self, *_: object) -> None:
        self._connection.interrupt()
        for runner, _device in self._idle:
            runner.close()
        self._connection.close()

    @cached_property
    def runtime(self) -> Runtime:
        return self._roster.runtime

    def each(
        self,
        run_options: RunOptions,
        work: Callable[[Session, Item], Result],
        items: Iterable[Item],
    ) -> Generator[Result, None, None]:
        listed = list(items)
        with Store(self.workspace.store) as store:
            run = store.begin_run(self.setting(run_options), run_options.command, run_options.tags)
        at_once = max(1, min(self._roster.devices, len(listed)))
        with ThreadPoolExecutor(at_once) as pool:
            try:
                yield from pool.map(partial(self._do, run_options, run, at_once, work), listed)
            except BaseException:
                self._connection.interrupt()
                raise

    def _do(
        self,
        run_options: RunOptions,
        run: Run,
        at_once: int,
        work: Callable[[Session, Item], Result],
        item: Item,
    ) -> Result:
        """Do one item on one worker. If that worker is lost, another resumes from the store."""
        compiler = self.compiler.with_options(self.compiler.options)
        compiler.jobs = ceil_div(compiler.jobs, at_once)
        for _ in range(ATTEMPTS):
            try:
                with ExitStack() as stack:
                    runner = self._runner(run_options, stack)
                    store = stack.enter_context(Store(self.workspace.store))
                    return work(Session(compiler, runner, store, run), item)
            except SessionLostError:
                self._tell("A worker was lost, so its work in flight is run again.")
        raise ProfilerError(f"{ATTEMPTS} workers were lost on one piece of work. See their logs.")

    def _runner(self, run_options: RunOptions, stack: ExitStack) -> RemoteRunner:
        """Take a runner, which is idle again when the stack closes unless its worker was lost."""
        while True:
            try:
                runner, device = self._idle.pop()
                break
            except IndexError:
                self._connection.check_open()
            if taken := self._roster.take():
                address, runtime, device = taken
                runner = RemoteRunner(
                    self._connection, address, runtime, run_options.cold, run_options.timeout
                )
                break
            time.sleep(0.2)

        def release(error_type: object, *_: object) -> None:
            if error_type is SessionLostError:
                self._roster.give_back(device)
            else:
                self._idle.append((runner, device))

        stack.push(release)
        return runner
