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

from .description import ModuleFiles
from .elements import Array
from .errors import ProfilerError
from .module import Module
from .options import DeviceOptions

# The child finds modules where we do, and not in the current folder unless we do.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[2]); "
    f"from {__name__} import serve; serve()"
)


class GpuModule:
    """Its process is replaced after any failure."""

    def __init__(self, files: ModuleFiles, options: DeviceOptions) -> None:
        self._files, self._options = files, options
        self._process: _Process | None = None

    def call(self, function: str, arrays: list[Array]) -> list[Array]:
        process, self._process = self._process or _Process(self._files, self._options), None
        results: list[Array] = process.ask(function, arrays)
        self._process = process
        return results


class _Process:
    def __init__(self, files: ModuleFiles, options: DeviceOptions) -> None:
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
            self.ask(files, options)

    def ask(self, *request: object) -> Any:
        """Send a request and return its answer. Any failure stops the process."""
        with ExitStack() as on_failure:
            on_failure.callback(self._stop)
            try:
                self._connection.send(request)
                answer = self._connection.recv()
            except (EOFError, OSError):
                status = self._child.wait()
                raise ProfilerError(f"the GPU's process ended with status {status}.") from None
            if isinstance(answer, ProfilerError):
                raise answer
            on_failure.pop_all()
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
            connection.send(module.call(*connection.recv()))
    except ProfilerError as error:
        connection.send(error)
    except EOFError:
        pass
    os._exit(0)


def _exit_with_parent() -> None:
    """Standard input is a pipe from the parent, which closes even after kill -9."""
    os.read(0, 1)
    os._exit(0)
