"""Helpers that several test files share."""

import io
import logging
import os
import socket
import subprocess
import sys
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest

from profiler import ProfilerError
from profiler.backends.registry import resolve_target, runtime_for
from profiler.cli.main import main
from profiler.measure.evaluation import Evaluator
from profiler.measure.verify import OperationWorkload
from profiler.recipes.config import Dispatch
from profiler.recipes.programs import program_for
from profiler.toolchain.installation import find_compiler

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
CPU = resolve_target("cpu")


def cli(folder, *arguments, status=0, environment=None):
    """The command: in this process, which saves a second, unless it needs an environment."""
    words = list(map(str, arguments))
    if environment is None:
        done = _in_process(folder, words)
    else:
        command = [BIN / "dispatch-profiler", *words]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stdout + done.stderr
    return done


def _in_process(folder, words):
    out, err = io.StringIO(), io.StringIO()
    with (
        chdir(folder),
        redirect_stdout(out),
        redirect_stderr(err),
        patch("sys.argv", ["dispatch-profiler", *words]),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    # A command given a scheduler silences logging for its process, which later tests share.
    logging.disable(logging.NOTSET)
    return subprocess.CompletedProcess(words, ending.value.code, out.getvalue(), err.getvalue())


def failures(compiler, runner, configs):
    """Compile each operation's configs, all in few runs, and say why any of them is not right."""
    evaluator = Evaluator(compiler, runner)
    dispatches = [Dispatch(op, config) for op, own in configs.items() for config in own]
    assert all(configs.values())
    trials = evaluator.build({each: program_for(each, compiler.target) for each in dispatches})
    for operation in configs:
        runner.use(OperationWorkload(operation))
        evaluator.verify(trial for trial in trials if trial.label.operation == operation)
    return {trial.label.name: trial.reason for trial in trials if trial.status != "verified"}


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
