"""An exported program in PyTorch's eager mode."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from ....core.arrays import Array
from .reference import as_exported, call_of, to_tensor


def timed_call(
    path: Path, threads: int, arrays: Sequence[Array], outputs: Sequence[int]
) -> Callable[[], object]:
    """Eager mode computes every output, whichever are wanted."""
    torch.set_num_threads(threads)
    program = as_exported(path)
    module = program.module(check_guards=False)
    module.validate_inputs = False  # The user's own module makes no such checks.
    arguments, keywords = call_of(program, [to_tensor(array.copy()) for array in arrays])

    def call() -> object:
        with torch.no_grad():
            return module(*arguments, **keywords)

    return call
