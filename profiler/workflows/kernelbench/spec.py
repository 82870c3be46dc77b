"""A kernel, and the sizes to run it at."""

import re
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

from ...core.errors import ProfilerError, quoted, unknown

DTYPES = ("f32", "f16", "bf16")
FILLS = ("rnd", "id", "0", "1")
_ELEMENTS = (*DTYPES, "f64", "i64", "i32", "i16", "i8", "i1")
_LARGEST_TENSOR = 2**40


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    element: str | None = None
    """Without an element type, a float tensor takes --dtype, and any other keeps its type."""
    fill: str = "rnd"


@dataclass(frozen=True)
class Limits:
    """A kernel is scaled down until it is within these limits."""

    flops: float
    bytes: int


@dataclass(frozen=True)
class KernelSpec:
    path: Path
    name: str
    """The name is like `level1/2_Name`, or is the file's stem."""
    dtype: str = "f32"
    inputs: tuple[TensorSpec, ...] | None = None
    init_args: tuple[Any, ...] | None = None
    sizes: tuple[tuple[int, int], ...] = ()
    """Each pair is a size in the file and the value that replaces it."""


def parse_fill(text: str) -> str:
    if (fill := text.strip().lower()) not in FILLS:
        raise unknown("initialization", text, FILLS)
    return fill


def parse_tensor(text: str) -> TensorSpec:
    """Read `64x128`, `64x128xf32` or `64x128xf32xrnd`."""
    parts = [part.strip() for part in re.split("[x×]", text.lower())]
    typed = next((i for i, part in enumerate(parts) if part in _ELEMENTS), len(parts))
    sizes, rest = parts[:typed], parts[typed:]
    if (
        len(rest) > 2
        or len(sizes) > 16
        or not all(re.fullmatch("[1-9][0-9]{0,11}", s) for s in sizes)
    ):
        raise ProfilerError(f"{quoted(text)} is not a shape. Write it as 64x128 or 64x128xf32xrnd.")
    if prod(map(int, sizes)) > _LARGEST_TENSOR:
        raise ProfilerError(f"{quoted(text)} has more than {_LARGEST_TENSOR:,} elements.")
    fill = parse_fill(rest[1]) if rest[1:] else "rnd"
    return TensorSpec(tuple(map(int, sizes)), rest[0] if rest else None, fill)


def parse_dtype(text: str) -> str:
    if (dtype := text.strip().lower()) not in DTYPES:
        raise unknown("--dtype", text, DTYPES)
    return dtype


@dataclass(frozen=True)
class Request:
    """This asks for one kernel to be converted."""

    spec: KernelSpec
    limits: Limits | None = None
    """Without limits, the kernel keeps its sizes."""
    is_run: bool = False
    is_frozen: bool = False
    """A frozen kernel needs only its sizes here, since its MLIR is made later with the weights."""
    bin_dir: Path | None = None


@dataclass(frozen=True)
class Converted:
    mlir: str
    """`main` takes the kernel's tensors, then its weights."""
    sizes: tuple[tuple[int, int], ...]
    input_shapes: tuple[tuple[int, ...], ...]
    output_shapes: tuple[tuple[int, ...], ...]
    flops: float
    kernel_class: str
    draws_random_numbers: bool
    was_cached: bool = False
