"""Lists of sizes, types and layouts, and the operations that they multiply out to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

from ..core.dtypes import parse_type_pair
from ..core.errors import ProfilerError, quoted, unknown
from ..core.operation import CONV_LAYOUTS, LAYOUTS, Operation
from ..core.window import Window

MAX_OPERATIONS = 10_000
DEFAULT_SIZE = 256
DEFAULT_BATCH = 16

Sizes = Sequence[int]


@dataclass(frozen=True)
class Problem:
    """An operation, with the slice counts to try if it is a split-k one."""

    operation: Operation
    slices: tuple[int, ...] = ()


def comma_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def parse_sizes(text: str, label: str) -> list[int]:
    """Read `64,128` or `128:1025:128`, whose end is excluded."""
    ranges = []
    for item in comma_list(text) or [""]:
        parts = [part.strip() for part in item.split(":")]
        if len(parts) > 3 or not all(re.fullmatch(r"0*[1-9][0-9]{0,17}", part) for part in parts):
            raise ProfilerError(
                f"{label}: {quoted(item)} is not a size. Use positive whole numbers, as in "
                "512, 64,128 or 128:1025:128."
            )
        start, *rest = (int(part.lstrip("0")) for part in parts)
        ranges.append(range(start, *rest) if rest else range(start, start + 1))
        if not ranges[-1]:
            raise ProfilerError(
                f"{label}: the range {item} is empty. Its end is excluded, so it must be above "
                "its start."
            )
    check_count(sum(map(len, ranges)), label)
    return list(dict.fromkeys(size for sizes in ranges for size in sizes))


def parse_slices(text: str, label: str) -> tuple[int, ...]:
    slices = parse_sizes(text, label)
    if min(slices) < 2 or len(slices) > 64:
        raise ProfilerError(f"{label}: give up to 64 slice counts, each of 2 or more.")
    return tuple(slices)


def parse_types(text: str) -> list[tuple[str, str]]:
    return [parse_type_pair(item) for item in comma_list(text) or [text]]


def parse_layouts(text: str) -> list[str]:
    layouts = comma_list(text.lower()) or [text]
    for layout in layouts:
        if layout not in (*LAYOUTS, *CONV_LAYOUTS):
            raise unknown("layout", layout, (*LAYOUTS, *CONV_LAYOUTS))
    return layouts


def check_count(count: int, label: str) -> None:
    if count > MAX_OPERATIONS:
        raise ProfilerError(
            f"{label} gives {count:,} operations; the limit is {MAX_OPERATIONS:,}. "
            "Use fewer sizes or a larger step."
        )


def check_fits_memory(operation: Operation, memory: int) -> None:
    # Two test cases with their f64 references and temporaries, and the device's copies.
    matmul = operation.as_matmul()
    elements = sum(map(prod, (matmul.lhs_shape, matmul.rhs_shape, matmul.result_shape)))
    needed = 4 * operation.bytes + 16 * elements
    if needed > memory:
        raise ProfilerError(
            f"{operation.name} needs about {needed / 2**30:.1f} GiB of memory to be verified, and "
            f"the machine has {memory / 2**30:.1f} GiB. Use a smaller shape."
        )


def check_problem(problem: Problem, memory: int) -> None:
    operation, fewest = problem.operation, min(problem.slices, default=1)
    if operation.kind == "matmul_splitk" and fewest > operation.k:
        raise ProfilerError(
            f"{operation.name} cannot be cut into {fewest} slices, since K is {operation.k}. "
            "Use fewer slices."
        )
    check_fits_memory(operation, memory)


@dataclass(frozen=True)
class Sweep:
    """Every combination of its lists."""

    kind: str
    m: Sizes
    n: Sizes
    k: Sizes
    batch: Sizes = (1,)
    types: Sequence[tuple[str, str]] = (("f32", "f32"),)
    layouts: Sequence[str] = ("tt",)
    slices: tuple[int, ...] = ()
    window: Window | None = None
    constant_weights: bool = False
    tail: tuple[str, ...] = ()

    def size(self) -> int:
        return prod(map(len, (self.m, self.n, self.k, self.batch, self.types, self.layouts)))

    def problems(self) -> list[Problem]:
        combinations = product(self.batch, self.m, self.n, self.k, self.types, self.layouts)
        rest = (self.window, self.constant_weights, self.tail)
        return [
            Problem(Operation(self.kind, m, n, k, batch, into, out, layout, *rest), self.slices)
            for batch, m, n, k, (into, out), layout in combinations
        ]


def expand(sweeps: Sequence[Sweep], label: str) -> list[Problem]:
    """The distinct operations. The slice counts of repeated ones are merged."""
    check_count(sum(sweep.size() for sweep in sweeps), label)
    slices: dict[Operation, tuple[int, ...]] = {}
    for problem in (problem for sweep in sweeps for problem in sweep.problems()):
        known = slices.get(problem.operation, ())
        slices[problem.operation] = tuple(sorted({*known, *problem.slices}))
    return [Problem(operation, counts) for operation, counts in slices.items()]
