"""What a search found."""

from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from ..core.arrays import Array
from ..core.errors import ProfilerError
from ..core.program import Program
from ..core.target import Target
from ..executors.session import Session
from ..measure.statistics import Speedup
from ..operations.base import Operation
from ..recipes.config import Config
from ..toolchain.compiler import CompileOptions, Compiler
from .final import Outcome


@dataclass(frozen=True)
class TuneResult:
    """This holds the winner of one operation. Times and speed-ups are from the final race."""

    operation: Operation
    target: Target
    trials: int
    seconds: float
    """This is the time spent on the search, over all the runs that it took."""
    budget: float
    from_store: bool
    config: Config | None = None
    """If no config works, this is None and the fields below are empty too."""
    runtime_ms: float | None = None
    numpy_ms: float | None = None
    best_stock: Config | None = None
    speedup_vs_default: Speedup | None = None
    speedup_vs_stock: Speedup | None = None
    speedup_vs_numpy: Speedup | None = None
    mlir: str = field(default="", repr=False)
    compile_flags: tuple[str, ...] = field(default=(), repr=False)
    _cache: Path = field(default=Path(), repr=False)
    _bin_dir: Path | None = field(default=None, repr=False)
    _device: str | None = field(default=None, repr=False)
    _run: str = field(default="", repr=False)
    is_conclusive: bool = True
    """An inconclusive race left open whether a tuned config or a stock mode is faster."""
    tuned_vs_stock: Speedup | None = None
    """This compares the best tuned config with the best stock mode, whichever won."""

    has_searched: bool = True
    """This is false if the budget ran out after the stock modes and the first candidates."""

    cublas_ms: float | None = None
    speedup_vs_cublas: Speedup | None = None

    @property
    def gflops(self) -> float | None:
        return self.operation.gflops(self.runtime_ms / 1e3) if self.runtime_ms else None

    @property
    def beats_stock(self) -> bool:
        return self.config is not None and not self.config.is_stock

    def load(self, *weights: Array) -> Callable[..., Array]:
        """Return the winner as a function of its operands, in the operation's own layouts.

        If the weights of a `_const` operation are given, it takes only the other operands.
        """
        from .loading import load

        if self.config is None:
            raise ProfilerError(f"{self.operation.name} has no working config to load.")
        program = Program(self.mlir, "main", self.compile_flags)
        compiler = Compiler(self._cache, self.target, CompileOptions(bin_dir=self._bin_dir))
        return load(self.operation, program, compiler, self._device, weights)


_SPEEDUPS = ("vs_default", "vs_stock", "tuned_vs_stock")


def summarize(
    outcome: Outcome | None, trials: int, seconds: float, budget: float
) -> dict[str, Any]:
    """Put a result in the form that the store keeps."""
    summary: dict[str, Any] = {"trials": trials, "seconds": seconds, "budget": budget}
    if outcome is None:
        return summary
    speedups = {name: getattr(outcome, name) for name in _SPEEDUPS}
    speedups[f"vs_{outcome.library}"] = outcome.vs_library
    return {
        **summary,
        **{name: value and astuple(value) for name, value in speedups.items()},
        "config": outcome.winner.measurement.dispatch.config.to_dict(),
        "program": outcome.winner.program,
        "is_conclusive": outcome.is_conclusive,
        "run": outcome.winner.run,
        "runtime_seconds": outcome.winner.measurement.seconds,
        f"{outcome.library}_seconds": outcome.library_seconds,
        "best_stock": outcome.best_stock and outcome.best_stock.to_dict(),
    }


def result_from(
    session: Session, operation: Operation, summary: dict[str, Any], *, from_store: bool
) -> TuneResult:
    runtime = session.runner.runtime
    spending = (summary["trials"], summary["seconds"], summary["budget"])
    program = session.store.program(summary.get("program", ""))
    if program is None:
        return TuneResult(operation, session.target, *spending, from_store)
    vs_default, vs_stock, tuned_vs_stock, vs_numpy, vs_cublas = (
        Speedup(*summary[name]) if summary.get(name) else None
        for name in (*_SPEEDUPS, "vs_numpy", "vs_cublas")
    )
    return TuneResult(
        operation,
        session.target,
        *spending,
        from_store,
        config=Config.from_dict(summary["config"]),
        runtime_ms=summary["runtime_seconds"] * 1e3,
        numpy_ms=(summary.get("numpy_seconds") or 0) * 1e3 or None,
        cublas_ms=(summary.get("cublas_seconds") or 0) * 1e3 or None,
        speedup_vs_cublas=vs_cublas,
        best_stock=summary["best_stock"] and Config.from_dict(summary["best_stock"]),
        speedup_vs_default=vs_default,
        speedup_vs_stock=vs_stock,
        speedup_vs_numpy=vs_numpy,
        mlir=program.mlir,
        compile_flags=program.flags,
        _cache=session.compiler.cache.folder,
        _bin_dir=session.compiler.options.bin_dir,
        _device=f"{runtime.driver}:{runtime.index}" if runtime.index else None,
        _run=summary["run"],
        is_conclusive=summary.get("is_conclusive", True),
        tuned_vs_stock=tuned_vs_stock,
        has_searched=summary.get("has_searched", True),
    )
