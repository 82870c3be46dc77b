"""Checks of the profiler itself: its compile cost, its statistics, and how it scales."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

import profiler
from profiler.backends.registry import resolve_target, runtime_for
from profiler.core.program import Program
from profiler.generators.configs import candidates
from profiler.measure.kernel import Kernel
from profiler.measure.runner import Runner
from profiler.measure.statistics import speedup
from profiler.measure.timer import race
from profiler.measure.timing import Timing
from profiler.measure.verify import OperationWorkload
from profiler.recipes.config import DEFAULT_CONFIG, Dispatch
from profiler.recipes.programs import program_for
from profiler.search.search import batch_size
from profiler.toolchain.compiler import CompileOptions, Compiler
from profiler.workflows.commands import benchmark_flags

BIN = Path(sys.executable).parent
CPU = resolve_target("cpu")
OPERATION = profiler.Operation.parse("matmul_384x512x256_f32")


def best_programs(count: int) -> list[Program]:
    found = candidates(OPERATION, CPU)[:count]
    return [program_for(Dispatch(OPERATION, each.config), CPU) for each in found]


def compile_cost(folder: Path) -> None:
    """A batch of the size that a search uses, against one compiler process for each config."""
    compiler = Compiler(folder, CPU, CompileOptions(force=True))
    programs = best_programs(batch_size(compiler.jobs))
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for _ in range(3):
        for alone, samples in seconds.items():
            start = time.perf_counter()
            compiler.build(programs, alone=alone)
            samples.append((time.perf_counter() - start) / len(programs))
    ratio = speedup(seconds[True], seconds[False]).ratio
    print(
        f"Compiling {len(programs)} configs: {median(seconds[False]):.3f} s each in batches, "
        f"{median(seconds[True]):.3f} s alone; ratio {ratio:.2f}"
    )


def ties(folder: Path) -> None:
    """Two builds of one kernel, in races as short and as long as final races get."""
    compiler, dispatch = (
        Compiler(folder, CPU, CompileOptions()),
        candidates(OPERATION, CPU)[0].config,
    )
    twins = [program_for(Dispatch(OPERATION, dispatch), CPU, name) for name in ("left", "right")]
    builds = compiler.build(twins, alone=True)
    for rounds in (6, 40):
        tied = 0
        for _ in range(20):
            timings = [
                Timing(Kernel(compiler.cache.path(build), build.function)) for build in builds
            ]
            with Runner(runtime_for(CPU, None)) as runner:
                runner.use(OperationWorkload(OPERATION))
                race(runner, timings, rounds)
            tied += speedup(timings[0].samples, timings[1].samples).is_tie
        print(f"A kernel against itself, {rounds} rounds: a tie in {tied} of 20 races")


def agreement(folder: Path) -> None:
    """Reported speed-ups against those that iree-benchmark-module gives for the export."""
    for name in (OPERATION.name, "matmul_1024x1024x1024_f32", "batch_matmul_12x128x32x128_f32"):
        (result,) = profiler.tune(name, device="cpu", budget=6, generated_dir=folder)
        default = program_for(Dispatch(result.operation, DEFAULT_CONFIG), CPU, "main")
        seconds: dict[Path, list[float]] = {}
        for index, program in enumerate(
            [Program(result.mlir, "main", result.compile_flags), default]
        ):
            module = folder / f"{index}.vmfb"
            command = [BIN / "iree-compile", "-", *program.flags, "-o", module]
            subprocess.run(command, input=program.mlir, text=True, check=True)
            seconds[module] = []
        flags = benchmark_flags(result.operation, runtime_for(CPU, None))
        flags += ["--benchmark_format=json", "--benchmark_min_time=0.2s"]
        for _ in range(5):
            for module, samples in seconds.items():
                command = [BIN / "iree-benchmark-module", f"--module={module}", *flags]
                report = subprocess.run(command, capture_output=True, check=True).stdout
                samples.append(json.loads(report)["benchmarks"][0]["real_time"])
        ours, theirs = result.speedup_vs_default.ratio, speedup(*seconds.values()).ratio
        print(
            f"{name}: reported {ours:.2f}×, "
            f"iree-benchmark-module {theirs:.2f}× ({ours / theirs - 1:+.1%})"
        )


def scaling(folder: Path) -> None:
    """The time and the peak memory, children included, of a suite and one ten times as long."""
    for count in (2, 20):
        command = [BIN / "dispatch-profiler", "tune", "--device=cpu", "--budget=4"]
        command += [f"--problem-m=200:{200 + count}", f"--generated-dir={folder / str(count)}"]
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.1)
        elapsed = time.perf_counter() - start
        print(
            f"{count} operations: {elapsed:.1f} s, {peak / 2**20:.0f} MiB, "
            f"exit {process.returncode}"
        )


def main() -> None:
    checks = {check.__name__: check for check in (compile_cost, ties, agreement, scaling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"any of: {', '.join(checks)}")
    for name in parser.parse_args().checks or checks:
        with tempfile.TemporaryDirectory() as folder:
            checks[name](Path(folder))


if __name__ == "__main__":
    main()
