"""Python functions run in a child process, so that a crash or a hang costs only that call."""

import json
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

from .child import Child, ChildError
from .errors import ProfilerError, is_shortage, summary_of
from .limits import usable_memory

Result = TypeVar("Result")

# The child finds modules where we do, and not in the current folder unless we do.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[2]); "
    "from profiler.core.helper import serve; serve()"
)


class Helper:
    """A helper runs calls in one child, which starts on first use and is replaced after a crash."""

    def __init__(
        self,
        role: str = "process",
        *,
        memory_bytes: int | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._role, self._environment = role, environment
        self._memory_bytes = memory_bytes or usable_memory() * 9 // 10
        self._link: tuple[Child, Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        link, self._link = self._link, None
        for resource in link or ():
            resource.close()

    def interrupt(self) -> None:
        """End a call that another thread is waiting for."""
        if link := self._link:
            link[0].kill()

    def call(self, timeout: float, function: Callable[..., Result], *arguments: Any) -> Result:
        """A `ProfilerError` comes back as it is, and any other failure as a `ChildError`."""
        child, connection = self._link or self._start()
        try:
            connection.send((function, arguments))
            child.wait_until(connection.poll, timeout)
            reply: tuple[Result, Exception | None] = connection.recv()
        except ChildError as error:
            self.close()
            raise ChildError(f"the {self._role} {error}", error.is_transient) from None
        except (EOFError, OSError):
            child.has_exited(5)
            last_words = child.output().strip().splitlines()[-1:]
            message = ": ".join([f"the {self._role} {child.fate}", *last_words])
            was_killed = child.was_killed
            self.close()
            raise ChildError(message[:600], was_killed) from None
        if reply[1]:
            raise reply[1]
        return reply[0]

    def _start(self) -> tuple[Child, Connection]:
        ours, theirs = Pipe()
        path = json.dumps([str(entry) for entry in sys.path])
        with theirs:
            command = [sys.executable, "-P", "-c", _BOOT, str(theirs.fileno()), path]
            child = Child(
                command,
                self._memory_bytes,
                environment=self._environment,
                pass_fds=[theirs.fileno()],
            )
        self._link = child, ours
        return self._link


def serve() -> None:
    """Answer each (function, arguments) with (result, None) or (None, error)."""
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            os._exit(0)
        try:
            function, arguments = pickle.loads(request)
            del request
            connection.send((function(*arguments), None))
        except (ProfilerError, ChildError) as error:
            connection.send((None, error))
        except (Exception, SystemExit) as error:
            connection.send((None, ChildError(summary_of(error), is_shortage(summary_of(error)))))
