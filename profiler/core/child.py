"""Child processes with limits on time and memory, which die with this process."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import wait
from pathlib import Path

import psutil

_GUARD = Path(__file__).with_name("guard.py")
_POLL_SECONDS = 0.25


class ChildError(Exception):
    """A child crashed, hung or outgrew its memory."""


def usable_memory() -> int:
    """Bytes of memory, within the container's limit where there is one."""
    total: int = psutil.virtual_memory().total
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path(limit).read_text()))
    return total


def usable_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


class Child:
    def __init__(
        self,
        command: Sequence[str],
        memory_bytes: int,
        *,
        environment: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self._memory_bytes = memory_bytes
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        lifeline, self._lifeline = os.pipe()
        # The child holds the other end, so this one becomes readable when it exits.
        self._exited, held = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", str(_GUARD), str(lifeline), *command],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env={**os.environ, **(environment or {})},
            pass_fds=(lifeline, held, *pass_fds),
            start_new_session=True,
        )
        os.close(lifeline)
        os.close(held)

    def wait_until(self, ready: Callable[[float], object], timeout: float) -> None:
        """Call `ready` with a time to block for, until it holds or a limit is passed."""
        deadline = time.monotonic() + timeout
        while not ready(min(_POLL_SECONDS, timeout)):
            if time.monotonic() > deadline:
                raise ChildError(f"timed out after {timeout:g} s")
            if self._resident_bytes() > self._memory_bytes:
                raise ChildError(f"used more than {self._memory_bytes / 2**30:.1f} GiB of memory")

    def has_exited(self, patience: float) -> bool:
        if wait([self._exited], patience):
            self._process.wait()
        return self._process.poll() is not None

    @property
    def succeeded(self) -> bool:
        return self._process.returncode == 0

    @property
    def fate(self) -> str:
        code = self._process.returncode or 0
        number = code - 128 if code > 128 else -code
        if number in signal.valid_signals():
            return f"crashed ({signal.strsignal(number)})"
        return f"exited with status {code}"

    def output(self, limit_bytes: int = 1 << 28) -> str:
        self._log.seek(0)
        return self._log.read(limit_bytes).decode(errors="replace")

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        os.close(self._lifeline)
        os.close(self._exited)
        self._log.close()

    def _resident_bytes(self) -> int:
        try:
            family = psutil.Process(self._process.pid).children(recursive=True)
            return sum(member.memory_info().rss for member in family)
        except psutil.Error:
            return 0
