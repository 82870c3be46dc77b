"""Suites: YAML files that list operations."""

import re
from dataclasses import replace
from itertools import product
from math import prod
from pathlib import Path

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, field_validator

from ..core.errors import ProfilerError, quoted, unknown
from ..core.files import refuse_newer
from ..core.operation import Operation
from ..core.operation_names import parse_kind
from ..core.yaml_text import read_yaml
from .sweep import (
    DEFAULT_BATCH,
    Sweep,
    check_count,
    comma_list,
    parse_layouts,
    parse_sizes,
    parse_slices,
    parse_types,
)

FORMAT_VERSION = 1
_PACKAGE = Path(__file__).parents[1]
# A wheel carries the suites inside the package; a checkout has them beside it.
_BUILT_IN = _PACKAGE / "suites" if (_PACKAGE / "suites").is_dir() else _PACKAGE.parent / "manifest"
_TOP_KEYS = ("operations", "format_version", "name", "description")


class Entry(BaseModel):
    """One item of `operations`. Any value may be a list."""

    model_config = ConfigDict(extra="forbid")

    name: str | None = None
    kind: str | None = Field(None, validation_alias=AliasChoices("kind", "op_kind"))
    shape: str | None = None
    m: str | None = None
    n: str | None = None
    k: str | None = None
    batch: str | None = None
    dtype: str = "f32"
    layout: str | None = None
    filter: str | None = None
    stride: str | None = None
    padding: str | None = None
    dilation: str | None = None
    split_k_slices: str | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _join_lists(cls, value: object) -> object:
        is_list = isinstance(value, list) and all(isinstance(item, str) for item in value)
        return ",".join(value) if isinstance(value, list) and is_list else value


def built_in_suites() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.yaml"))


def load_suite(name: str) -> list[Sweep]:
    """Read a built-in suite by its name, or a file by its path."""
    path = Path(name)
    if name.lower() in built_in_suites():
        path = _BUILT_IN / f"{name.lower()}.yaml"
    elif not path.suffix and len(path.parts) < 2 and not path.is_file():
        raise unknown("suite", name, [*built_in_suites(), "FILE.yaml"])
    sweeps: list[Sweep] = []
    count = 0
    for number, item in enumerate(_items(path), 1):
        try:
            added = _sweeps(item)
            for sweep in added:
                count += sweep.size()
                check_count(count, "the suite")
                sweep.problems()  # So that a bad operation is told with its entry.
        except ProfilerError as error:
            raise ProfilerError(f"{path}, entry {number}: {error}") from None
        sweeps += added
    return sweeps


def _items(path: Path) -> list[object]:
    document = read_yaml(path)
    if isinstance(document, dict):
        version = document.get("format_version", "1")
        if not isinstance(version, str) or not re.fullmatch(r"[0-9]{1,9}", version):
            raise ProfilerError(f"{path}: format_version must be a whole number.")
        refuse_newer(str(path), int(version), FORMAT_VERSION)
        for key in document:
            if key not in _TOP_KEYS:
                raise ProfilerError(f"{path}: {unknown('key', key, _TOP_KEYS)}")
        document = document.get("operations")
    if not isinstance(document, list) or not document:
        raise ProfilerError(
            f"{path} lists no operations. Write, for example:\n"
            "operations:\n  - {kind: matmul, shape: 512x512x512, dtype: f32}"
        )
    return document


def sweep_of(operation: Operation) -> Sweep:
    sizes = ([operation.m], [operation.n], [operation.k], [operation.batch])
    types = [(operation.input_type, operation.result_type)]
    rest = (operation.window, operation.constant_weights, operation.tail)
    return Sweep(operation.kind, *sizes, types, [operation.layout], (), *rest)


def _sweeps(item: object) -> list[Sweep]:
    if isinstance(item, str):
        if not item.strip()[:1].isdigit():
            return [sweep_of(Operation.parse(item))]
        item = {"shape": item}
    entry = _validated(item)
    is_conv = any((entry.filter, entry.stride, entry.padding, entry.dilation))
    if parse_kind(entry.kind or ("conv2d" if is_conv else "matmul")) == "conv2d":
        return _convolutions(entry)
    if is_conv:
        raise ProfilerError("filter, stride, padding and dilation need kind: conv2d.")
    slices = parse_slices(entry.split_k_slices, "split_k_slices") if entry.split_k_slices else ()
    sweeps = []
    for m, n, k, batch in _shapes(entry):
        implied = "batch_matmul" if batch else "matmul_splitk" if slices else "matmul"
        kind = parse_kind(entry.kind or implied)
        if slices and kind != "matmul_splitk":
            raise ProfilerError("split_k_slices needs kind: matmul_splitk.")
        batch = batch or [DEFAULT_BATCH if kind == "batch_matmul" else 1]
        layouts = parse_layouts("tt" if entry.layout is None else entry.layout)
        sweeps.append(Sweep(kind, m, n, k, batch, parse_types(entry.dtype), layouts, slices))
    return sweeps


def _convolutions(entry: Entry) -> list[Sweep]:
    """`shape` is the image as NxHxWxC, whatever its layout."""
    if not entry.shape or not entry.filter or any((entry.m, entry.n, entry.k, entry.batch)):
        raise ProfilerError("a conv2d takes shape: NxHxWxC and filter: FxHxW.")
    texts = (entry.shape, entry.filter, entry.stride, entry.padding, entry.dilation)
    lists = [
        [re.sub(r"\s*[x×*]\s*", "x", item.lower()) for item in comma_list(text or default)]
        for text, default in zip(texts, "00101", strict=True)
    ]
    check_count(prod(map(len, lists)), "the entry")
    types, layouts = parse_types(entry.dtype), parse_layouts(entry.layout or "nhwc")
    names = ("conv2d_nhwc_{}_{}_s{}_p{}_d{}_f32".format(*parts) for parts in product(*lists))
    return [replace(sweep_of(Operation.parse(n)), types=types, layouts=layouts) for n in names]


def _validated(item: object) -> Entry:
    try:
        return Entry.model_validate(item)
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "extra_forbidden":
            raise unknown("key", first["loc"][0], Entry.model_fields) from None
        if first["loc"]:
            raise ProfilerError(f"{first['loc'][0]} must be a value or a list of values.") from None
        raise ProfilerError("write an operation's name, or keys such as shape and dtype.") from None


def _shapes(entry: Entry) -> list[tuple[list[int], list[int], list[int], list[int]]]:
    """Lists of M, N, K and batch; the last is empty when there is no batch."""
    batch = parse_sizes(entry.batch, "batch") if entry.batch is not None else []
    if entry.shape is None:
        if entry.m is None or entry.n is None or entry.k is None:
            raise ProfilerError("give shape: MxNxK, or all of m, n and k.")
        sizes = parse_sizes(entry.m, "m"), parse_sizes(entry.n, "n"), parse_sizes(entry.k, "k")
        return [(*sizes, batch)]
    if entry.m or entry.n or entry.k:
        raise ProfilerError("give shape or m, n and k, not both.")
    texts = entry.shape.split(",")
    if len(texts) in (3, 4) and all(text.strip().isdigit() for text in texts):
        texts = ["x".join(texts)]
    shapes = []
    for text in texts:
        parts = re.split("[x×*]", text.lower())
        if len(parts) not in ((3,) if batch else (3, 4)):
            raise ProfilerError(
                f"{quoted(text)} is not a shape. Write MxNxK, or BxMxNxK without a batch key."
            )
        *leading, m, n, k = (parse_sizes(part, "shape") for part in parts)
        shapes.append((m, n, k, leading[0] if leading else batch))
    return shapes
