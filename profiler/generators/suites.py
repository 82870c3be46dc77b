"""Suites: YAML files that list operations."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.errors import ProfilerError, error_context, quoted, unknown
from ..core.files import refuse_newer
from ..core.yaml_text import read_yaml
from ..operations.base import KINDS, Operation, parse_kind
from ..operations.conv import Conv
from ..operations.matmul import Matmul
from ..recipes.base import recipe_of
from ..recipes.config import Config, parse_config
from .sweep import Problem, check_count, combinations, comma_list, parse_sizes, parse_slices

FORMAT_VERSION = 1
_PACKAGE = Path(__file__).parents[1]
# A wheel carries the suites inside the package; a checkout has them beside it.
_BUILT_IN = _PACKAGE / "suites" if (_PACKAGE / "suites").is_dir() else _PACKAGE.parent / "manifest"
_TOP_KEYS = ("operations", "configs", "format_version", "name", "description")
_COMMON_KEYS = ("name", "kind", "op_kind", "shape", "split_k_slices", "configs")


def entry_keys() -> list[str]:
    own = (key for kind in KINDS.values() for key in kind.suite_keys)
    return list(dict.fromkeys([*_COMMON_KEYS, *own]))


def built_in_suites() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.yaml"))


def load_suite(name: str) -> list[Problem]:
    """Read a built-in suite by its name, or a file by its path."""
    path = Path(name)
    if name.lower() in built_in_suites():
        path = _BUILT_IN / f"{name.lower()}.yaml"
    elif not path.suffix and len(path.parts) < 2 and not path.is_file():
        raise unknown("suite", name, [*built_in_suites(), "FILE.yaml"])
    items, shared = _document(path)
    problems: list[Problem] = []
    for number, item in enumerate(items, 1):
        with error_context(f"{path}, entry {number}"):
            problems += _problems(item)
            check_count(len(problems), "the suite")
    # A config at the top is for every operation of its recipe's type.
    return [
        replace(each, configs=(*each.configs, *_for_its_type(each.operation, shared)))
        for each in problems
    ]


def _for_its_type(operation: Operation, configs: Sequence[Config]) -> list[Config]:
    return [each for each in configs if isinstance(operation, recipe_of(each).operation_type)]


def _document(path: Path) -> tuple[list[object], tuple[Config, ...]]:
    document, configs = read_yaml(path), tuple[Config, ...]()
    if isinstance(document, dict):
        version = document.get("format_version", "1")
        if not isinstance(version, str) or not re.fullmatch(r"[0-9]{1,9}", version):
            raise ProfilerError(f"{path}: format_version must be a whole number.")
        refuse_newer(str(path), int(version), FORMAT_VERSION)
        for key in document:
            if key not in _TOP_KEYS:
                raise ProfilerError(f"{path}: {unknown('key', key, _TOP_KEYS)}")
        with error_context(path):
            configs = _configs(document.get("configs", []))
        document = document.get("operations")
    if not isinstance(document, list) or not document:
        raise ProfilerError(
            f"{path} lists no operations. Write, for example:\n"
            "operations:\n  - {kind: matmul, shape: 512x512x512, dtype: f32}"
        )
    return document, configs


def _configs(items: object) -> tuple[Config, ...]:
    listed: list[Any] = items if isinstance(items, list) else [items]
    for item in listed:
        if not isinstance(item, dict) or not all(type(value) is str for value in item.values()):
            raise ProfilerError("write each config as {recipe: tiled, mr: 4, nr: 16, ...}.")
    configs = tuple(map(parse_config, listed))
    for config in configs:
        recipe_of(config)  # Refuses an unknown one.
    return configs


def _problems(item: object) -> list[Problem]:
    if isinstance(item, str):
        if not item.strip()[:1].isdigit():
            return [Problem(Operation.parse(item))]
        item = {"shape": item}
    if not isinstance(item, dict):
        raise ProfilerError("write an operation's name, or keys such as shape and dtype.")
    configs = _configs(item.get("configs", []))
    entry = {key: _text(key, value) for key, value in item.items() if key != "configs"}
    entry.pop("name", None)
    kind = entry.pop("kind", "") or entry.pop("op_kind", "")
    counts = entry.pop("split_k_slices", "")
    slices = parse_slices(counts, "split_k_slices") if counts else ()
    if not kind and entry.keys() & (Conv.suite_keys.keys() - {"shape", *Matmul.suite_keys}):
        kind = Conv.kinds[0]
    if not kind or parse_kind(kind) in Matmul.kinds:
        operations = _matmuls(kind, entry, has_slices=bool(slices))
    else:
        lists = {key: _values(text) for key, text in entry.items()}
        operations = combinations(parse_kind(kind), lists, "the entry")
    if slices and operations[0].slice_counts(()) is None:
        raise ProfilerError("split_k_slices needs kind: matmul_splitk.")
    return [Problem(operation, slices, configs) for operation in operations]


def _text(key: str, value: object) -> str:
    """Any value of a suite may be a list."""
    if key not in entry_keys():
        raise unknown("key", key, entry_keys())
    items: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        raise ProfilerError(f"{key} must be a value or a list of values.")
    return ",".join(items)


def _values(text: str) -> list[str]:
    return [re.sub(r"\s*[x×*]\s*", "x", item) for item in comma_list(text.lower()) or [text]]


def _matmuls(kind: str, entry: dict[str, str], *, has_slices: bool) -> list[Operation]:
    """A matmul's sizes may be ranges, and its kind follows from its keys."""
    others = {k: _values(v) for k, v in entry.items() if k not in ("shape", "batch", *"mnk")}
    operations: list[Operation] = []
    for m, n, k, batch in _shapes(entry):
        implied = Matmul.implied_kind(has_batch=bool(batch), has_slices=has_slices)
        sizes: dict[str, Sequence[object]] = {"batch": batch or [""], "m": m, "n": n, "k": k}
        operations += combinations(parse_kind(kind or implied), {**sizes, **others}, "the entry")
        check_count(len(operations), "the entry")
    return operations


def _shapes(entry: Mapping[str, str]) -> list[tuple[list[int], list[int], list[int], list[int]]]:
    """Return lists of M, N, K and batch. The last is empty when there is no batch."""
    batch = parse_sizes(entry["batch"], "batch") if "batch" in entry else []
    if "shape" not in entry:
        if not entry.keys() >= set("mnk"):
            raise ProfilerError("give shape: MxNxK, or all of m, n and k.")
        m, n, k = (parse_sizes(entry[key], key) for key in "mnk")
        return [(m, n, k, batch)]
    if entry.keys() & set("mnk"):
        raise ProfilerError("give shape or m, n and k, not both.")
    texts = entry["shape"].split(",")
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
