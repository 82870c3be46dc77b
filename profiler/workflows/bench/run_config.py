"""What a benchmark function returns."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True)
class BenchmarkRunConfig:
    module: Any
    """An `iree.compiler.ir.Module`, or MLIR text."""
    arguments: Sequence[Any] | None = None
    """numpy arrays; made from the signature when left out."""
    _: KW_ONLY
    function: str | None = None
    """By default `main`, or the only public one."""
    expected: Any = None
    """An array, or a list of one for each result."""
    flops: float | None = None
    compile_flags: Sequence[str] = ()
