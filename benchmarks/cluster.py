"""Compile throughput on one and two one-core Dask workers, and what Dask adds to a candidate."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import psutil

from profiler import Dispatch, Operation
from profiler.core.files import Workspace
from profiler.executors.local import Executor, RunOptions
from profiler.executors.options import ExecutorOptions
from profiler.executors.session import Session
from profiler.generators.configs import candidates
from profiler.measure.evaluation import Rounds
from profiler.measure.statistics import speedup
from profiler.measure.verify import OperationWorkload
from profiler.recipes.programs import program_for
from profiler.toolchain.compiler import CompileOptions

DASK = Path(sys.executable).with_name("dask")
OPERATION = Operation.parse("matmul_384x512x256_f32")
CANDIDATES, ROUNDS = 64, 3


@contextmanager
def cluster(cores: list[int], folder: Path) -> Iterator[tuple[str, psutil.Process]]:
    """A scheduler, and a worker on each core. Yields the address and the scheduler."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    worker = [
        "worker",
        address,
        "--host=127.0.0.1",
        "--nthreads=1",
        "--no-nanny",
        "--resources=device=1",
    ]
    commands = [[DASK, "scheduler", f"--host={address}"]]
    commands += [["taskset", "-c", str(core), DASK, *worker] for core in cores]
    with ExitStack() as stack:
        processes = []
        for command in commands:
            log = Path(tempfile.mkdtemp(dir=folder), "log")
            quiet = ["--no-dashboard", "--dashboard-address=127.0.0.1:0"]
            process = psutil.Popen(
                [*command, *quiet], cwd=log.parent, stderr=log.open("w"), stdout=subprocess.DEVNULL
            )
            stack.callback(process.kill)
            processes.append(process)
            while not any(word in log.read_text() for word in ("Scheduler at", "Registered to")):
                time.sleep(0.1)
        yield address, processes[0]


def programs_of(executor: Executor) -> dict:
    dispatches = [
        Dispatch(OPERATION, each.config)
        for each in candidates(OPERATION, executor.target)[:CANDIDATES]
    ]
    return {dispatch: program_for(dispatch, executor.target) for dispatch in dispatches}


def compile_seconds(executor: Executor) -> float:
    programs, start = list(programs_of(executor).values()), time.perf_counter()
    assert not any(build.failure for build in executor.compiler.build(programs))
    return (time.perf_counter() - start) / CANDIDATES


def trial_seconds(session: Session, programs: dict) -> list[float]:
    """As a search times them: each calibrated alone, then two rounds for every twelve."""
    session.runner.use(OperationWorkload(OPERATION))
    trials = session.build(programs)
    session.runner.prepare()
    seconds = []
    for first in range(0, 60, 12):
        start = time.perf_counter()
        for trial in trials[first : first + 12]:
            session.calibrate(trial)
        session.race(trials[first : first + 12], Rounds(2))
        seconds.append((time.perf_counter() - start) / 12)
    return seconds


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def main() -> None:
    cores, flags = sorted(os.sched_getaffinity(0))[:2], {"device": "cpu"}
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder, places, schedulers = Path(name), {}, {}
        for label, count in (("one worker", 1), ("two workers", 2), ("no cluster", 0)):
            address, schedulers[label] = (
                stack.enter_context(cluster(cores[:count], folder)) if count else (None, None)
            )
            options = CompileOptions(jobs=count or 1, force=True)
            places[label] = stack.enter_context(
                ExecutorOptions(Workspace.under(folder / label), flags, options, address).open()
            )
        times = {label: [] for label in places}
        for _ in range(ROUNDS):
            for label, executor in places.items():
                os.sched_setaffinity(0, cores[:1] if label == "no cluster" else cores)
                times[label].append(compile_seconds(executor))
        for label, samples in times.items():
            print(f"Compiling, {label}: {median(samples) * 1e3:.0f} ms a candidate")
        gain = speedup(times["two workers"], times["one worker"]).ratio
        print(f"Two workers against one: {gain:.2f}×")

        os.sched_setaffinity(0, cores)
        for label in ("no cluster", "one worker"):
            executor, watched = (
                places[label],
                [psutil.Process(), *filter(None, [schedulers[label]])],
            )
            before = list(map(cpu_seconds, watched))
            programs = programs_of(executor)
            (samples,) = executor.each(RunOptions("benchmark"), trial_seconds, [programs])
            spent = [
                (cpu_seconds(each) - was) / CANDIDATES * 1e3
                for each, was in zip(watched, before, strict=True)
            ]
            print(f"Timing, {label}: {median(samples) * 1e3:.0f} ms a candidate")
            print(
                "  CPU ms a candidate, compiling included (client, scheduler):",
                *(f"{ms:.1f}" for ms in spent),
            )
        modules = list(executor.workspace.cache.glob("*.vmfb"))
        sent = len(pickle.dumps(list(programs.values())))
        built = sum(module.stat().st_size for module in modules)
        print(f"A candidate: {sent // CANDIDATES} bytes of MLIR, {built // CANDIDATES} of module")


if __name__ == "__main__":
    main()
