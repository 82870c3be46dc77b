"""Helpers that several test files share."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from profiler import ProfilerError
from profiler.backends.registry import program_for, resolve_target, runtime_for
from profiler.core.config import Dispatch
from profiler.measure.reference import OperationWorkload
from profiler.toolchain.installation import find_compiler
from profiler.tuning.entrant import enter

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
CPU = resolve_target("cpu")


def cli(folder, *arguments, status=0, environment=None):
    done = subprocess.run(
        [BIN / "dispatch-profiler", *map(str, arguments)],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert "Traceback" not in done.stderr
    assert done.returncode == status, done.stdout + done.stderr
    return done


def failures(compiler, runner, operation, configs):
    """Compile and verify, and say what went wrong with each config that failed."""
    dispatches = [Dispatch(operation, config) for config in configs]
    entrants = enter(compiler, {d: program_for(d, compiler.target) for d in dispatches})
    runner.use(OperationWorkload(operation))
    for entrant in entrants:
        entrant.verify(runner)
    return {e.dispatch.name: e.measurement().reason for e in entrants if e.status != "verified"}


def wrapped_compiler(folder, shell_lines):
    """An --iree-bin-dir whose compiler runs some shell lines before the real one."""
    folder.mkdir(exist_ok=True)
    script = folder / "iree-compile"
    script.write_text(f'#!/bin/sh\n{shell_lines}\nexec "{find_compiler().path}" "$@"\n')
    script.chmod(0o755)
    return folder


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def _vulkan_problem():
    try:
        runtime_for(resolve_target("vulkan"), None)
    except ProfilerError as error:
        return str(error)
    return ""


_NO_VULKAN = _vulkan_problem()
# CI installs lavapipe, so there its absence is a failure.
needs_vulkan = pytest.mark.skipif(bool(_NO_VULKAN) and not os.getenv("CI"), reason=_NO_VULKAN)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
