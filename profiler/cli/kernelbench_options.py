"""Flags that the kernelbench commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..core.errors import ProfilerError, quoted, require_extra

Selectors = Annotated[
    list[str] | None,
    Argument(metavar="[KERNEL]...", help="LEVEL,ID as in 2,17, a prefix of a name, or a file."),
]
Checkout = Annotated[
    Path,
    Option("--kernelbench-dir", metavar="PATH", help="The repository, its levels, or one file."),
]
Levels = Annotated[
    list[str] | None, Option("--level", metavar="LIST", help="Whole levels; by default 1 and 2.")
]
Ignore = Annotated[
    list[str] | None, Option("--ignore", metavar="KERNEL", help="Skip it; may be repeated.")
]
IgnoreFile = Annotated[
    Path | None, Option("--ignore-file", metavar="FILE", help="Kernels to skip, one a line.")
]
Dtype = Annotated[str, Option("--dtype", metavar="NAME", help="f32, f16 or bf16.")]
Timeout = Annotated[
    float, Option("--timeout", metavar="SECONDS", min=0.1, help="To convert one kernel.")
]
MaxMemory = Annotated[
    float | None,
    Option("--max-memory", metavar="GIB", min=0.01, max=1e6, help="To convert one kernel."),
]


def require_packages() -> None:
    from ..toolchain.installation import require_bindings

    require_extra("torch", "torch")
    require_bindings()


def memory_bytes(gibibytes: float | None) -> int | None:
    return int(gibibytes * 2**30) if gibibytes and gibibytes > 0 else None


def parse_levels(texts: list[str] | None) -> list[int]:
    items = [
        item.strip().lower().removeprefix("level") for item in ",".join(texts or ()).split(",")
    ]
    for item in filter(None, items):
        if not (item.isascii() and item.isdigit() and len(item) < 6):
            raise ProfilerError(f"--level: {quoted(item)} is not a level's number.")
    return [int(item) for item in items if item]
