"""Tuned kernels against IREE's stock modes, numpy, PyTorch and the FMA peak.

Each operation is tuned with an empty store. Its winner is then rebuilt from the exported MLIR and
flags, and raced against all the others in the same interleaved rounds.
"""

import argparse
import importlib.util
import os
import re
import tempfile
from pathlib import Path
from statistics import geometric_mean

import threadpoolctl
from rivals import Torch

import profiler
from profiler.backends.registry import backend_of, runtime_for
from profiler.core.program import Program
from profiler.emitters.builder import tensor_type
from profiler.emitters.ceilings import peak_kernel
from profiler.measure.kernel import Kernel, Numpy
from profiler.measure.runner import Runner
from profiler.measure.statistics import speedup
from profiler.measure.timer import race
from profiler.measure.timing import Timing
from profiler.measure.verify import OperationWorkload
from profiler.recipes.programs import program_for
from profiler.recipes.stock import stock_configs
from profiler.toolchain.compiler import CompileOptions, Compiler

GROUPS = {
    "dense": [
        "matmul_256x512x128_f32",
        "matmul_128x1536x384_f32",
        "matmul_384x768x3072_f32",
        "matmul_128x128x12288_f32",
        "matmul_2048x2048x64_f32",
        "matmul_197x333x771_f32",
        "matmul_1000x1001x999_f32",
        "matmul_1024x1024x1024_f32",
        "matmul_2048x2048x2048_f32",
        "matmul_128x384x1536_f32t_f32n_f32t",
        "batch_matmul_16x512x64x512_f32",
        "batch_matmul_12x128x32x128_f32",
    ],
    "vector": ["matmul_1x4096x4096_f32", "matmul_2048x1x8192_f32"],
    "types": [f"matmul_512x512x512_{types}" for types in ("f16_f32", "bf16_f32", "i8_i32")],
}
STOCK = ("default", "o3", "data_tiling")


def side_by_side(result: profiler.TuneResult, cache: Path, rounds: int) -> dict[str, list[float]]:
    """Each rival's seconds for the operation's FLOPs, in every round."""
    operation, target = result.operation, result.target
    programs = {"tuned": Program(result.mlir, "main", result.compile_flags)}
    for config in stock_configs(target):
        programs[config.label] = program_for(profiler.Dispatch(operation, config), target, "main")
    mlir, length, peak_flops = peak_kernel(target)
    # It is called with the operation's operands, as the others are, and reads a constant instead.
    operands = ", ".join(
        f"%in{i}: {tensor_type(*each)}" for i, each in enumerate(operation.operands)
    )
    kind = tensor_type([length], "f32")
    given = f"%half = arith.constant dense<0.5> : {kind}\n"
    given += f"%given = util.optimization_barrier %half : {kind}"  # Or LLVM does the sums itself.
    mlir = re.sub(r"@main\(%given: .*?\)(.*)", rf"@main({operands})\1\n{given}", mlir, count=1)
    programs["peak"] = Program(mlir, "main", tuple(backend_of(target).target_flags(target)))
    compiler = Compiler(cache, target, CompileOptions())
    builds = compiler.build(list(programs.values()), alone=True)
    kernels = {
        name: Kernel(compiler.cache.path(build), "main")
        for name, build in zip(programs, builds, strict=True)
    }
    timings = {name: Timing(kernel) for name, kernel in kernels.items()} | {
        "numpy": Timing(Numpy())
    }
    if importlib.util.find_spec("torch"):
        timings["torch"] = Timing(Torch())
    with Runner(runtime_for(target, None)) as runner:
        runner.use(OperationWorkload(operation))
        if problem := runner.verify(kernels["tuned"]):
            raise SystemExit(f"{operation.name} is wrong: {problem}")
        race(runner, list(timings.values()), rounds)
    if errors := {name: timing.error for name, timing in timings.items() if timing.error}:
        raise SystemExit(f"{operation.name}: {errors}")
    times = {name: timing.samples for name, timing in timings.items()}
    times["peak"] = [seconds * operation.flops / peak_flops for seconds in times["peak"]]
    return times


def run_group(names: list[str], options: argparse.Namespace) -> None:
    columns = ["tuned", *STOCK, "numpy", "torch", "peak"]
    ratios: dict[str, list[float]] = {
        "faster BLAS": [],
        "numpy": [],
        "best stock": [],
        "default": [],
    }
    header = ["Operation", *columns, *(f"vs {name}" for name in ratios), "trials", "seconds"]
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            (result,) = profiler.tune(
                name,
                device="cpu",
                threads=options.threads,
                budget=options.budget,
                generated_dir=folder,
            )
            times = side_by_side(result, Path(folder, "generated", "cache"), options.rounds)
        gains = {rival: speedup(times["tuned"], samples).ratio for rival, samples in times.items()}
        gains["best stock"] = min(gains[mode] for mode in STOCK)
        gains["faster BLAS"] = min(gains["numpy"], gains.get("torch", gains["numpy"]))
        cells = [name]
        for column in columns:
            samples = sorted(times.get(column, ()))
            cells.append(
                f"{result.operation.gflops(samples[len(samples) // 2]):.1f}" if samples else "-"
            )
        for rival, values in ratios.items():
            values += [gains[rival]] if rival in gains else []
            cells.append(f"{gains[rival]:.2f}" if rival in gains else "-")
        print(f"| {' | '.join(cells)} | {result.trials} | {result.seconds:.1f} |", flush=True)
    means = ", ".join(f"{geometric_mean(v):.3f}× {rival}" for rival, v in ratios.items() if v)
    print(
        f"\nGeometric means: {means}. Lowest against the faster BLAS: "
        f"{min(ratios['faster BLAS']):.2f}×."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operations", nargs="*", help=f"names, or groups: {', '.join(GROUPS)}")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--budget", type=float, default=30)
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    # PyTorch's threads must stop spinning before the next rival's turn.
    os.environ.setdefault("GOMP_SPINCOUNT", "30000")
    for blas in threadpoolctl.threadpool_info():
        print(f"numpy: {blas['internal_api']} {blas['version']}, {blas.get('architecture')} kernel")
    print(f"{options.threads} thread(s), {options.budget:g} s an operation. Speeds are GFLOP/s.")
    chosen = options.operations or list(GROUPS)
    named = [name for name in chosen if name not in GROUPS]
    for names in filter(None, [*(GROUPS[name] for name in chosen if name in GROUPS), named]):
        run_group(names, options)


if __name__ == "__main__":
    main()
