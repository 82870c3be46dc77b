"""A module on a GPU, which runs in a process of its own.

IREE may find the GPU's driver only on a library path that is set before a process starts. And a
fault on a GPU spoils its context, which only a new process can replace.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import weakref
from contextlib import ExitStack
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from .elements import Array
from .errors import ProfilerError, RefusedCallError
from .folder import ModuleFiles
from .forking import never_free, watch_forks
from .module import Module, Traits, lost_state_error
from .options import DeviceOptions

# The child finds modules where we do, and not in the current folder unless we do.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[2]); "
    f"from {__name__} import serve; serve()"
)


def open_module(files: ModuleFiles, options: DeviceOptions, traits: Traits) -> "Module | GpuModule":
    return Module(files, options, traits) if options.is_cpu else GpuModule(files, options, traits)


class GpuModule:
    """Calls take turns in one process, which is replaced after a failure or a fork."""

    def __init__(self, files: ModuleFiles, options: DeviceOptions, traits: Traits) -> None:
        self._setup, self._has_state = (files, options, traits), not traits.is_pure
        self._lock, self._was_called = threading.Lock(), False
        self._process = _Process(files, options, traits)
        watch_forks(self)

    def call(self, function: str, arrays: list[Array]) -> list[Array]:
        with self._lock:
            if not self._process.is_running:
                if self._has_state and self._was_called:
                    raise lost_state_error()
                self._process = _Process(*self._setup)
            self._was_called = True
            results: list[Array] = self._process.ask(function, arrays)
            return results

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._process.disown()


class _Process:
    def __init__(self, files: ModuleFiles, options: DeviceOptions, traits: Traits) -> None:
        self._connection, theirs = Pipe()
        command = [sys.executable, "-P", "-c", _BOOT, str(theirs.fileno())]
        command.append(json.dumps([str(entry) for entry in sys.path]))
        with theirs, tempfile.TemporaryDirectory() as aliases:
            for name, path in options.library_aliases:
                Path(aliases, name).symlink_to(path)
            search_path = os.pathsep.join(filter(None, [aliases, os.getenv("LD_LIBRARY_PATH")]))
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                env={**os.environ, "LD_LIBRARY_PATH": search_path},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            theirs.close()
            self._stop = weakref.finalize(self, _stop, self._child, self._connection)
            self.ask(files, options, traits)

    @property
    def is_running(self) -> bool:
        return self._stop.alive

    def disown(self) -> None:
        """Leave the process to the parent of this fork."""
        if self._stop.detach():
            self._connection.close()
            assert self._child.stdin
            self._child.stdin.close()
            never_free(self._child)

    def ask(self, *request: object) -> Any:
        """Send a request and return its answer. A failure or an interruption stops the process."""
        with ExitStack() as on_failure:
            on_failure.callback(self._stop)
            try:
                self._connection.send(request)
                answer = self._connection.recv()
            except (EOFError, OSError):
                status = self._child.wait()
                raise ProfilerError(f"the GPU's process ended with status {status}.") from None
            if not isinstance(answer, ProfilerError) or isinstance(answer, RefusedCallError):
                on_failure.pop_all()
        if isinstance(answer, ProfilerError):
            raise answer
        return answer


def _stop(child: "subprocess.Popen[bytes]", connection: Connection) -> None:
    connection.close()
    with child:
        child.kill()


def serve() -> None:
    """Open the module that the first request names, and then answer calls."""
    connection = Connection(int(sys.argv[1]))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        module = Module(*connection.recv())
        connection.send(None)
        while True:
            try:
                connection.send(module.call(*connection.recv()))
            except RefusedCallError as error:
                connection.send(error)
    except ProfilerError as error:
        connection.send(error)
    except EOFError:
        pass
    os._exit(0)


def _exit_with_parent() -> None:
    """Standard input is a pipe from the parent, which closes even after kill -9."""
    os.read(0, 1)
    os._exit(0)
