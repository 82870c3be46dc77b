"""The parent's side of the worker process."""

import json
import os
import sys
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Self

from ..core.child import Child, ChildError, usable_memory
from ..core.errors import ProfilerError
from ..core.target import Runtime
from .kernel import Kernel, Rival

if TYPE_CHECKING:
    from .arrays import Array
    from .verify import Workload

DEFAULT_TIMEOUT = 120.0
_SET_UP_TIMEOUT = 900.0
# The worker finds modules where we do, and not in the current folder unless we do.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[2]); "
    "from profiler.measure.worker import serve; serve()"
)


class KernelError(Exception):
    """A kernel failed, crashed or hung. The next call gets a new worker."""


class Runner:
    def __init__(
        self, runtime: Runtime, *, cold: bool = False, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        self.runtime, self.cold, self.timeout = runtime, cold, timeout
        self._worker: tuple[Child, Connection] | None = None
        self._workload: Workload | None = None
        self._is_open = self._is_loaded = False
        self._aliases: TemporaryDirectory[str] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._worker:
            for resource in self._worker:
                resource.close()
        if self._aliases:
            self._aliases.cleanup()
            self._aliases = None
        self._worker, self._is_open, self._is_loaded = None, False, False

    def use(self, workload: "Workload") -> None:
        """Choose what later calls run on."""
        self._workload, self._is_loaded = workload, False

    def prepare(self, *, cases: bool = False) -> None:
        """Start the worker and make the inputs. Calls do so themselves when they have to."""
        try:
            if not self._is_open:
                self._start()
                self._call("open", (self.runtime,), _SET_UP_TIMEOUT)
                self._is_open = True
            if self._workload and not self._is_loaded:
                self._call("load", (self._workload, self.cold), _SET_UP_TIMEOUT)
                self._is_loaded = True
            if cases:
                self._call("prepare_cases", (), _SET_UP_TIMEOUT)
        except KernelError as error:
            raise ProfilerError(
                f"cannot set up the {self.runtime.driver} device: {error}"
            ) from None

    def verify(self, kernel: Kernel) -> str:
        """What is wrong with the kernel's results; empty when nothing is."""
        self.prepare(cases=True)
        return str(self._call("verify", (kernel,), 2 * self.timeout))

    def sample(
        self, rival: Rival, launches: int, *, warm_up: bool, timeout: float | None = None
    ) -> float:
        self.prepare()
        return float(self._call("sample", (rival, launches, warm_up), timeout or self.timeout))

    def call(self, kernel: Kernel, arrays: "list[Array]") -> "list[Array]":
        self.prepare()
        return list(self._call("call", (kernel, arrays), self.timeout))

    def _library_path(self) -> str:
        """A search path on which the runtime finds libraries under the names that it asks for."""
        if self._aliases is None:
            self._aliases = TemporaryDirectory(prefix="dispatch-profiler-")
            for name, path in self.runtime.library_aliases:
                Path(self._aliases.name, name).symlink_to(path)
        return os.pathsep.join(filter(None, [self._aliases.name, os.getenv("LD_LIBRARY_PATH")]))

    def _start(self) -> None:
        ours, theirs = Pipe()
        path = json.dumps([str(entry) for entry in sys.path])
        environment = {"OPENBLAS_THREAD_TIMEOUT": "22"}
        if self.runtime.cpus:
            threads = str(len(self.runtime.cpus))
            environment |= dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), threads)
        if self.runtime.library_aliases:
            environment["LD_LIBRARY_PATH"] = self._library_path()
        with theirs:
            child = Child(
                [sys.executable, "-P", "-c", _BOOT, str(theirs.fileno()), path],
                usable_memory() * 9 // 10,
                environment=environment,
                pass_fds=[theirs.fileno()],
            )
        self._worker = child, ours

    def _call(self, method: str, arguments: tuple[Any, ...], timeout: float) -> Any:
        assert self._worker
        child, connection = self._worker
        try:
            connection.send((method, arguments))
            child.wait_until(connection.poll, timeout)
            succeeded, value = connection.recv()
        except ChildError as error:
            succeeded, value = False, f"the kernel {error}"
        except (EOFError, OSError):
            child.has_exited(5)
            last_words = child.output().strip().splitlines()[-1:]
            succeeded, value = False, ": ".join([f"the worker {child.fate}", *last_words])
        if succeeded:
            return value
        self.close()  # After a fault, neither its memory nor a GPU's context can be trusted.
        raise value if isinstance(value, ProfilerError) else KernelError(value)
