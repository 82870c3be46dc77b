"""Lists of kernels with their sizes, in the YAML of LLVM's lighthouse."""

import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...core.errors import ProfilerError, unknown
from ...core.yaml_text import read_yaml
from .expressions import parse_arguments, parse_number
from .spec import TensorSpec, parse_fill, parse_tensor

CI_LIST = Path(__file__).with_name("ci.yaml")
_KEYS = (
    *("kernel", "input_shapes", "initializations", "output_shape"),
    *("init_args", "gflops", "pipeline", "warning"),
)


@dataclass(frozen=True)
class Listed:
    kernel: str
    inputs: tuple[TensorSpec, ...] | None = None
    output_shape: tuple[int, ...] | None = None
    init_args: tuple[Any, ...] | None = None
    flops: float | None = None
    kernel_class: str = ""
    warning: str = ""


def read_list(path: Path) -> list[Listed]:
    items, entries = read_yaml(path), []
    if not isinstance(items, list) or not items:
        raise ProfilerError(
            f"{path} lists no kernels. Write, for example:\n"
            "- {kernel: level1/2_Name.py, input_shapes: [64x128, 128x32]}"
        )
    for number, item in enumerate(items, 1):
        try:
            entries.append(_entry({"kernel": item} if isinstance(item, str) else item))
        except ProfilerError as error:
            raise ProfilerError(f"{path}, entry {number}: {error}") from None
    return entries


def _entry(item: object) -> Listed:
    if not isinstance(item, dict):
        raise ProfilerError("write keys such as kernel and input_shapes.")
    for key in item:
        if key not in _KEYS:
            raise unknown("key", key, _KEYS)

    def text(key: str) -> str:
        if not isinstance(value := item.get(key, ""), str):
            raise ProfilerError(f"{key} must be one value.")
        return value.strip()

    def texts(key: str) -> list[str]:
        value = item.get(key, [])
        values = list(filter(None, value.split(","))) if isinstance(value, str) else value
        if not isinstance(values, list) or not all(isinstance(each, str) for each in values):
            raise ProfilerError(f"{key} must be a list of values.")
        return values

    inputs, fills = list(map(parse_tensor, texts("input_shapes"))), texts("initializations")
    if not text("kernel"):
        raise ProfilerError("it names no kernel.")
    if len(fills) > len(inputs):
        raise ProfilerError("it has more initializations than input_shapes.")
    for index, fill in enumerate(fills):
        inputs[index] = replace(inputs[index], fill=parse_fill(fill))
    return Listed(
        text("kernel"),
        tuple(inputs) or None,
        parse_tensor(text("output_shape")).shape if text("output_shape") else None,
        parse_arguments(_flow(item["init_args"])) if "init_args" in item else None,
        parse_number(text("gflops")) * 1e9 if text("gflops") else None,
        unicodedata.normalize("NFKC", text("pipeline")).lower().rstrip("."),
        text("warning"),
    )


def _flow(value: object, depth: int = 0) -> str:
    """YAML has taken a list apart; this puts its text together again."""
    if isinstance(value, list) and depth < 3 and len(value) < 40:
        return f"[{', '.join(_flow(each, depth + 1) for each in value)}]"
    if not isinstance(value, str):
        raise ProfilerError("init_args must be a short tuple or list of values.")
    return value
