"""What runs on Dask's workers. They share no files with the client, so all is passed by value."""

import os
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ...backends.registry import backend_of, resolve_target, runtime_for
from ...core.errors import ProfilerError
from ...core.files import locked, temporary_folder
from ...core.program import Program
from ...core.target import Runtime, Target
from ...measure.kernel import Kernel
from ...measure.runner import Runner
from ...measure.timing import Timing
from ...toolchain.cache import Build
from ...toolchain.compiler import CompileOptions, Compiler
from ...toolchain.installation import find_compiler, runtime_version

# A client that was killed cannot close its session.
_ABANDONED_SECONDS = 3600


class SessionLostError(Exception):
    """The worker died or was restarted."""


@dataclass(frozen=True)
class Description:
    product: str
    iree: str
    host: str
    target: Target | None
    """This is the target that was asked about, or else the one that the flags name here."""
    runtime: Runtime | None
    cannot_measure: str
    cannot_compile: str


def describe(flags: Mapping[str, Any], target: Target | None) -> Description:
    runtime, reasons, host = None, ["", ""], socket.gethostname()
    with suppress(OSError):  # Containers on one host share this.
        host = Path("/proc/sys/kernel/random/boot_id").read_text()
    try:
        target = target or resolve_target(**flags)
        runtime = runtime_for(target, flags.get("device"))
    except ProfilerError as error:
        reasons[0] = str(error)
    try:
        find_compiler().require()
        if target:
            backend_of(target).check_compilable(target)
    except ProfilerError as error:
        reasons[1] = str(error)
    return Description(
        version("dispatch-profiler"), runtime_version(), host, target, runtime, *reasons
    )


def _host_lock(*, exclusive: bool) -> AbstractContextManager[None]:
    """Lock the host, exclusively to time on its CPU. Its workers may not share a TMPDIR."""
    return locked(
        Path(os.getenv("DISPATCH_PROFILER_LOCK_DIR", "/tmp/dispatch-profiler")), exclusive=exclusive
    )


def compile_batch(
    batch: Sequence[Program], model: bytes | None, target: Target, timeout: float
) -> tuple[list[Build], bytes]:
    """Return each program's build, and the bytes of the module that they share."""
    with (
        _host_lock(exclusive=False),
        temporary_folder() as name,
    ):
        folder = Path(name)
        if model is not None:
            (folder / "model").write_bytes(model)
            batch = [replace(batch[0], file=folder / "model")]
        compiler = Compiler(folder / "cache", target, CompileOptions(timeout=timeout))
        builds = compiler.compile_batch(list(batch), folder)
        modules = [compiler.cache.path(build) for build in builds.values() if build.module]
        return [builds[program] for program in batch], modules[0].read_bytes() if modules else b""


@dataclass
class _Client:
    runner: Runner
    folder: Path
    resources: ExitStack
    used: float = field(default_factory=time.monotonic)

    def localized(self, value: Any) -> Any:
        """Replace the client's module paths in a value with those of this worker's copies."""
        if isinstance(value, Kernel):
            return replace(value, module=self.folder / value.module.name)
        if isinstance(value, Timing):
            return replace(value, rival=self.localized(value.rival))
        return list(map(self.localized, value)) if isinstance(value, list) else value


_sessions: dict[str, _Client] = {}


def open_session(key: str, runtime: Runtime, cold: bool, timeout: float) -> None:
    for other, session in list(_sessions.items()):
        if time.monotonic() - session.used > _ABANDONED_SECONDS:
            close_session(other)
    resources = ExitStack()
    folder = resources.enter_context(temporary_folder())
    runner = resources.enter_context(Runner(runtime, cold=cold, timeout=timeout))
    _sessions[key] = _Client(runner, folder, resources)


def close_session(key: str) -> None:
    if session := _sessions.pop(key, None):
        session.resources.close()


def call_runner(
    key: str,
    modules: Mapping[str, bytes],
    workload: Any,
    method: str,
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
) -> Any:
    """Call a method of the session's runner. `perform` gives back the timings that it changed."""
    if (session := _sessions.get(key)) is None:
        raise SessionLostError
    runner, is_timed = session.runner, method in ("perform", "sample")
    arguments = list(map(session.localized, arguments))
    with _host_lock(exclusive=is_timed and bool(runner.runtime.cpus)):
        for name, content in modules.items():
            (session.folder / name).write_bytes(content)
        if workload is not None:
            runner.use(workload)
        session.used = time.monotonic()
        result = getattr(runner, method)(*arguments, **keywords)
    return arguments[1] if method == "perform" else result
