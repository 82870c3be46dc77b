"""What a benchmark function returns."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True)
class BenchmarkRunConfig:
    module: Any
    """This is an `iree.compiler.ir.Module`, or MLIR text."""
    arguments: Sequence[Any] | None = None
    """These numpy arrays are made from the signature when they are left out."""
    _: KW_ONLY
    function: str | None = None
    """The default is `main`, or the only public function."""
    expected: Any = None
    """Give an array, or a list with one for each result."""
    flops: float | None = None
    compile_flags: Sequence[str] = ()
