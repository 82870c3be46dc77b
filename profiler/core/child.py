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


# Dask sets the first for its workers. They make malloc hand memory back, which slows kernels.
_NOT_INHERITED = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_")
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGXFSZ)
# A child that ran for less of its time limit than this was kept waiting.
_BUSY_SHARE = 0.8


class ChildError(Exception):
    """A child crashed, hung or outgrew its memory."""

    def __init__(self, message: object, is_transient: bool = False) -> None:
        super().__init__(message)
        self.is_transient = is_transient
        """The machine may be to blame rather than the work: low memory, high load or a kill."""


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
            env={k: v for k, v in os.environ.items() if k not in _NOT_INHERITED}
            | dict(environment or {}),
            pass_fds=(lifeline, held, *pass_fds),
            start_new_session=True,
        )
        os.close(lifeline)
        os.close(held)

    def wait_until(self, ready: Callable[[float], object], timeout: float) -> None:
        """Call `ready` with a time to block for, until it holds or a limit is passed."""
        deadline, busy_before = time.monotonic() + timeout, None
        while not ready(min(_POLL_SECONDS, timeout)):
            resident, busy = self._usage()
            busy_before = busy if busy_before is None else busy_before
            if time.monotonic() > deadline:
                was_waiting = busy - busy_before < _BUSY_SHARE * (timeout - _POLL_SECONDS)
                raise ChildError(f"timed out after {timeout:g} s", was_waiting)
            if resident > self._memory_bytes:
                limit = self._memory_bytes / 2**30
                raise ChildError(f"used more than {limit:.1f} GiB of memory", is_transient=True)

    def has_exited(self, timeout: float) -> bool:
        if wait([self._exited], timeout):
            self._process.wait()
        return self._process.poll() is not None

    @property
    def succeeded(self) -> bool:
        return self._process.returncode == 0

    @property
    def _signal(self) -> int:
        code = self._process.returncode or 0
        return code - 128 if code > 128 else -code

    @property
    def was_killed(self) -> bool:
        return self._signal in _OUTSIDE_SIGNALS

    @property
    def fate(self) -> str:
        if self._signal in signal.valid_signals():
            verb = "was killed" if self.was_killed else "crashed"
            return f"{verb} ({signal.strsignal(self._signal)})"
        return f"exited with status {self._process.returncode or 0}"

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

    def _usage(self) -> tuple[int, float]:
        """Return the resident bytes and the CPU seconds of the child and its descendants."""
        try:
            family = psutil.Process(self._process.pid).children(recursive=True)
            resident = sum(member.memory_info().rss for member in family)
            return resident, sum(sum(member.cpu_times()[:4]) for member in family)
        except psutil.Error:
            return 0, 0.0
