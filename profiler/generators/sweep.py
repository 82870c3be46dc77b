"""Lists of sizes, types and layouts, and the operations that they multiply out to."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

from ..core.errors import ProfilerError, quoted
from ..core.target import Target
from ..operations.base import KINDS, Operation
from ..recipes.base import check_config, recipe_of
from ..recipes.config import Config, Dispatch

MAX_OPERATIONS = 10_000


@dataclass(frozen=True)
class Problem:
    """A problem is an operation, with the slice counts to try if it is a split-k one."""

    operation: Operation
    slices: tuple[int, ...] = ()
    configs: tuple[Config, ...] = ()
    """The user listed these configs."""

    def own_configs(self, target: Target) -> list[Config]:
        """List the user's configs for the target's backend, and refuse any that is not valid."""
        configs = [c for c in self.configs if recipe_of(c).backend in ("", target.backend)]
        for config in configs:
            check_config(Dispatch(self.operation, config), target)
        return configs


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


def check_count(count: int, label: str) -> None:
    if count > MAX_OPERATIONS:
        raise ProfilerError(
            f"{label} gives {count:,} operations; the limit is {MAX_OPERATIONS:,}. "
            "Use fewer sizes or a larger step."
        )


def check_fits_memory(operation: Operation, memory: int) -> None:
    needed = operation.verification_bytes
    if needed > memory:
        raise ProfilerError(
            f"{operation.name} needs about {needed / 2**30:.1f} GiB of memory to be verified, and "
            f"the machine has {memory / 2**30:.1f} GiB. Use a smaller shape."
        )


def combinations(kind: str, lists: Mapping[str, Sequence[object]], label: str) -> list[Operation]:
    """Make an operation for every combination of the lists. A missing key has its default."""
    keys = KINDS[kind].suite_keys
    for key in lists:
        if key not in keys:
            raise ProfilerError(f"a {kind} has no {key}; its keys are {', '.join(keys)}.")
    if missing := [key for key, default in keys.items() if default is None and key not in lists]:
        raise ProfilerError(
            f"a {kind} needs {' and '.join(missing)}. Its name is {KINDS[kind].example}."
        )
    check_count(prod(map(len, lists.values())), label)
    defaults = {key: default or "" for key, default in keys.items()}
    return [
        KINDS[kind].from_suite(kind, defaults | dict(zip(lists, map(str, values), strict=True)))
        for values in product(*lists.values())
    ]


def merged(problems: Iterable[Problem]) -> list[Problem]:
    """Keep one problem for each distinct operation, with all its slice counts and configs."""
    found: dict[Operation, Problem] = {}
    for problem in problems:
        known = found.get(problem.operation, Problem(problem.operation))
        found[problem.operation] = Problem(
            problem.operation,
            tuple(sorted({*known.slices, *problem.slices})),
            tuple(dict.fromkeys([*known.configs, *problem.configs])),
        )
    return list(found.values())
