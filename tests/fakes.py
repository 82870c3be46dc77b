"""A compiler and a runner with a clock of their own, for the logic of search and verdict."""

import random
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from profiler.backends.registry import resolve_target
from profiler.core.program import Program, Status
from profiler.core.target import Runtime
from profiler.executors.session import Session
from profiler.measure.kernel import Kernel
from profiler.measure.runner import Runner
from profiler.results.store import Setting
from profiler.toolchain.cache import Build, Cache
from profiler.toolchain.compiler import CompileOptions

# How many configs there are depends on the caches, so the host would not do.
CPU = resolve_target(cpu_arch="avx2")


class FakeCompiler:
    """A module's name is its program's, and compiling takes a tenth of a second of fake time."""

    target, jobs, options = CPU, 2, CompileOptions()

    def __init__(self, runner, refuses=lambda name: False):
        self.runner, self.refuses, self.cache = runner, refuses, Cache(Path())

    def lock(self, *, exclusive):
        return nullcontext()

    def stream(self, programs, *, alone=False):
        for program in dict.fromkeys(programs):
            self.runner.now += 0.1
            name = program.mlir
            if self.refuses(name):
                yield program, Build("main", failure=Status.COMPILE_FAILED, reason="refused")
            else:
                yield program, Build("main", name, fingerprint=name)


class FakeRunner(Runner):
    """`seconds` gives a kernel's true time from its name. `outliers` take up to five times it."""

    def __init__(self, seconds, *, wrong=lambda name: False, noise=0.0, outliers=0.0, seed=0):
        super().__init__(Runtime("local-sync", "fake", cpus=(0,)))
        self.seconds, self.wrong, self.noise, self.outliers = seconds, wrong, noise, outliers
        self.now, self.random, self.sampled = 0.0, random.Random(seed), Counter()

    def clock(self):
        return self.now

    def prepare(self, *, cases=False):
        pass

    def perform(self, timer, timings, on_round=None):
        with patch("profiler.measure.timer.random.Random", lambda: self.random):
            super().perform(timer, timings, on_round)

    def verify(self, rival, timeout=None):
        return "wrong on purpose" if self.wrong(rival.module.name) else ""

    def sample(self, rival, launches, *, warm_up, timeout=None):
        name = rival.module.name if isinstance(rival, Kernel) else "host"
        seconds = 0.001 if name == "host" else self.seconds(name)
        seconds *= self.random.lognormvariate(0, self.noise)
        if self.random.random() < self.outliers:
            seconds *= self.random.uniform(1.5, 5)
        self.now += seconds * launches
        self.sampled[name] += 1
        return seconds


def named_program(name):
    return Program(name, "main", ())


def fake_session(runner, store, refuses=lambda name: False):
    run = store.begin_run(Setting(CPU, "3.14", "fake", "fake"), "test")
    return Session(FakeCompiler(runner, refuses), runner, store, run)
