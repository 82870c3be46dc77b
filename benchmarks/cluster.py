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
from profiler.backends.registry import program_for
from profiler.core.files import Workspace
from profiler.facilities import open_facility
from profiler.generators.configs import candidates
from profiler.measure.reference import OperationWorkload
from profiler.measure.statistics import speedup
from profiler.toolchain.compiler import CompileOptions
from profiler.tuning.facility import Facility, Visit
from profiler.tuning.laboratory import Laboratory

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


def programs_of(facility: Facility) -> dict:
    dispatches = [
        Dispatch(OPERATION, each.config)
        for each in candidates(OPERATION, facility.target)[:CANDIDATES]
    ]
    return {dispatch: program_for(dispatch, facility.target) for dispatch in dispatches}


def compile_seconds(facility: Facility) -> float:
    programs, start = list(programs_of(facility).values()), time.perf_counter()
    assert not any(build.failure for build in facility.compiler.build(programs))
    return (time.perf_counter() - start) / CANDIDATES


def trial_seconds(laboratory: Laboratory, programs: dict) -> list[float]:
    """As a search times them: each calibrated alone, then two rounds for every twelve."""
    laboratory.runner.use(OperationWorkload(OPERATION))
    entrants = laboratory.enter(programs)
    laboratory.runner.prepare()
    seconds = []
    for first in range(0, 60, 12):
        start = time.perf_counter()
        for entrant in entrants[first : first + 12]:
            laboratory.calibrate(entrant.lane)
        laboratory.race(entrants[first : first + 12], 2)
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
                open_facility(address, Workspace.under(folder / label), flags, options)
            )
        times = {label: [] for label in places}
        for _ in range(ROUNDS):
            for label, facility in places.items():
                os.sched_setaffinity(0, cores[:1] if label == "no cluster" else cores)
                times[label].append(compile_seconds(facility))
        for label, samples in times.items():
            print(f"Compiling, {label}: {median(samples) * 1e3:.0f} ms a candidate")
        gain = speedup(times["two workers"], times["one worker"]).ratio
        print(f"Two workers against one: {gain:.2f}×")

        os.sched_setaffinity(0, cores)
        for label in ("no cluster", "one worker"):
            facility, watched = (
                places[label],
                [psutil.Process(), *filter(None, [schedulers[label]])],
            )
            before = list(map(cpu_seconds, watched))
            programs = programs_of(facility)
            (samples,) = facility.each(Visit("benchmark"), trial_seconds, [programs])
            spent = [
                (cpu_seconds(each) - was) / CANDIDATES * 1e3
                for each, was in zip(watched, before, strict=True)
            ]
            print(f"Timing, {label}: {median(samples) * 1e3:.0f} ms a candidate")
            print(
                "  CPU ms a candidate, compiling included (client, scheduler):",
                *(f"{ms:.1f}" for ms in spent),
            )
        modules = list(facility.workspace.cache.glob("*.vmfb"))
        sent = len(pickle.dumps(list(programs.values())))
        built = sum(module.stat().st_size for module in modules)
        print(f"A candidate: {sent // CANDIDATES} bytes of MLIR, {built // CANDIDATES} of module")


if __name__ == "__main__":
    main()
