"""The parent's side of the worker process."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from ..core.arrays import Array
from ..core.child import ChildError
from ..core.errors import ProfilerError
from ..core.files import temporary_folder
from ..core.helper import Helper
from ..core.target import Runtime
from .kernel import Kernel, Rival
from .timing import Timing
from .verify import Workload

DEFAULT_TIMEOUT = 120.0
_SET_UP_TIMEOUT = 900.0


class KernelError(ChildError):
    """A kernel failed, crashed or hung. The next call gets a new worker."""


class Runner:
    is_local = True
    """Whether kernels run on this machine, and so can read its files."""

    def __init__(
        self, runtime: Runtime, *, cold: bool = False, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        self.runtime, self.cold, self.timeout = runtime, cold, timeout
        self._worker: Helper | None = None
        self._workload: Workload | None = None
        self._is_open = self._is_loaded = False
        self._resources = ExitStack()
        self._modules: set[Path] = set()

    def clock(self) -> float:
        """Budgets and races read the time here, so that a fake runner can keep its own."""
        return time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._resources.close()
        self._worker, self._is_open, self._is_loaded = None, False, False

    def interrupt(self) -> None:
        """End a call that another thread is waiting for."""
        if worker := self._worker:
            worker.interrupt()

    def use(self, workload: Workload) -> None:
        """Choose what later calls run on."""
        self._workload, self._is_loaded = workload, False

    def prepare(self, *, cases: bool = False) -> None:
        """Start the worker and make the inputs. Calls do so themselves when they have to."""
        was_open = self._is_open
        try:
            if not was_open:
                self._call("open", (self.runtime,), _SET_UP_TIMEOUT)
                was_open = self._is_open = True
            if self._workload and not self._is_loaded:
                self._call("load", (self._workload, self.cold), _SET_UP_TIMEOUT)
                self._is_loaded, self._modules = True, set()
            if cases:
                self._call("prepare_cases", (), _SET_UP_TIMEOUT)
        except KernelError as error:
            what = (
                "the inputs and expected results"
                if was_open
                else f"the {self.runtime.driver} device"
            )
            raise ProfilerError(f"cannot set up {what}: {error}") from None

    def verify(self, rival: Rival, timeout: float | None = None) -> str:
        """What is wrong with its results; empty when nothing is."""
        self.prepare(cases=True)
        self._load(rival)
        return str(self._call("verify", (rival,), 2 * (timeout or self.timeout)))

    def sample(
        self, rival: Rival, launches: int, *, warm_up: bool, timeout: float | None = None
    ) -> float:
        self.prepare()
        self._load(rival)
        return float(self._call("sample", (rival, launches, warm_up), timeout or self.timeout))

    def size_seconds(self) -> list[float]:
        """What each of the workload's sizes took in a kernel's last sample."""
        return list(self._call("size_seconds", (), self.timeout))

    def call(
        self, kernel: Kernel, arrays: list[Array], constants: Sequence[int] = ()
    ) -> list[Array]:
        self.prepare()
        return list(self._call("call", (kernel, arrays, tuple(constants)), self.timeout))

    def perform(
        self,
        timer: Callable[..., None],
        timings: Sequence[Timing],
        on_round: Callable[[], None] | None = None,
    ) -> None:
        """Call one of the timer's functions, which adds to the timings, where the device is."""
        timer(self, timings, **({"on_round": on_round} if on_round else {}))

    def _load(self, rival: Rival) -> None:
        """A GPU's driver compiles a module as it loads it, which no kernel's limit has room for."""
        if (
            isinstance(rival, Kernel)
            and not self.runtime.cpus
            and rival.module not in self._modules
        ):
            self._call("load_module", (rival,), _SET_UP_TIMEOUT)
            self._modules.add(rival.module)

    def _library_path(self) -> str:
        """A search path on which the runtime finds libraries under the names that it asks for."""
        aliases = self._resources.enter_context(temporary_folder())
        for name, path in self.runtime.library_aliases:
            (aliases / name).symlink_to(path)
        return os.pathsep.join(filter(None, [str(aliases), os.getenv("LD_LIBRARY_PATH")]))

    def _start(self) -> Helper:
        environment = {"OPENBLAS_THREAD_TIMEOUT": "22"}
        if self.runtime.cpus:
            threads = str(len(self.runtime.cpus))
            environment |= dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), threads)
        if self.runtime.library_aliases:
            environment["LD_LIBRARY_PATH"] = self._library_path()
        return Helper("worker", environment=environment)

    def _call(self, method: str, arguments: tuple[Any, ...], timeout: float) -> Any:
        self._worker = self._worker or self._start()
        try:
            return self._worker.call(timeout, _in_worker, method, *arguments)
        except (ChildError, ProfilerError) as error:
            self.close()  # After a fault, neither its memory nor a GPU's context can be trusted.
            if isinstance(error, ChildError):
                raise KernelError(error, error.is_transient) from None
            raise


def _in_worker(method: str, *arguments: Any) -> Any:
    from .worker import perform  # Only the worker loads IREE's runtime.

    return perform(method, *arguments)
