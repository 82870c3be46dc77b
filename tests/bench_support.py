"""A benchmark file whose speed is set by its register tile."""

from support import CPU

from profiler import Config, Dispatch, Operation
from profiler.recipes.programs import program_for


def write_benchmark(folder, rows=6, columns=16):
    config = Config.of("tiled", mc=96, nc=96, mr=rows, nr=columns, kr=1)
    mlir = program_for(Dispatch(Operation("matmul", 192, 192, 192), config), CPU, "main").mlir
    (folder / "benchmark_tiles.py").write_text(
        f"import profiler\nbenchmark_matmul = lambda: profiler.BenchmarkRunConfig({mlir!r})"
    )
