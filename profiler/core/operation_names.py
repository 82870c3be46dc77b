"""Reading the names of operations."""

import re
from math import prod
from typing import Any

from .dtypes import parse_type_pair
from .errors import ProfilerError, quoted, unknown
from .tails import STEPS
from .window import Pair, Window, image_sizes

KINDS = ("matmul", "batch_matmul", "matmul_splitk", "conv2d")

_KIND_ALIASES = {"bmm": "batch_matmul", "split_k_matmul": "matmul_splitk", "conv": "conv2d"}
_SIZE = r"\d{1,18}"
_PAIR = f"{_SIZE}(?:x{_SIZE})?"
_ENDING = f"_(?P<types>[a-z0-9_:]+?)(?P<const>_const)?(?P<tail>(?:_(?:{'|'.join(STEPS)})){{0,9}})"
_MATMUL = re.compile(f"(?P<kind>[a-z_]+)_(?P<sizes>{_SIZE}(?:x{_SIZE}){{2,3}}){_ENDING}", re.ASCII)
_CONV = re.compile(
    f"conv2d_(?P<layout>nhwc|nchw)_(?P<image>{_SIZE}(?:x{_SIZE}){{3}})"
    f"_(?P<filter>{_SIZE}(?:x{_SIZE}){{2}})"
    f"(?:_s(?P<s>{_PAIR}))?(?:_p(?P<p>{_PAIR}))?(?:_d(?P<d>{_PAIR}))?{_ENDING}",
    re.ASCII,
)
_LONGEST_NAME = 400


def parse_kind(text: str) -> str:
    kind = text.strip().lower().replace("-", "_")
    kind = _KIND_ALIASES.get(kind, kind)
    if kind not in KINDS:
        raise unknown("operation kind", text, KINDS)
    return kind


def fields_of(name: str) -> dict[str, Any]:
    """The fields of the Operation that a full or short name stands for."""
    text = name.strip().lower()[:_LONGEST_NAME]
    is_conv = text.startswith("conv")
    examples = (
        "conv2d_nhwc_1x56x56x64_128x3x3_s2_p1_d1_f32: layout, image, filters by their size, "
        "stride, padding, dilation and type"
        if is_conv
        else "matmul_512x512x512_f32, batch_matmul_8x64x64x64_f32 or "
        "matmul_512x512x512_f16t_f16n_f32t"
    )
    malformed = ProfilerError(f"{quoted(name)} is not an operation name. Write it as {examples}.")
    match = (_CONV if is_conv else _MATMUL).fullmatch(text)
    if not match:
        raise malformed
    fields = _conv_fields(match) if is_conv else _matmul_fields(match)
    if not fields:
        raise malformed
    full = not is_conv and re.fullmatch(r"(\w+?)([tn])_\1([tn])_(\w+)t", match["types"])
    if full:
        types, fields["layout"] = f"{full[1]}:{full[4]}", full[2] + full[3]
    elif match["types"].count("_") < 2:
        types = match["types"].replace("_", ":")
    else:
        raise malformed
    fields["input_type"], fields["result_type"] = parse_type_pair(types)
    tail = tuple(match["tail"].split("_")[1:])
    return {**fields, "constant_weights": bool(match["const"]), "tail": tail}


def conv_fields(window: Window, filters: int, layout: str) -> dict[str, Any]:
    sizes = {"m": window.pixels, "n": filters, "k": window.depth}
    return {"kind": "conv2d", **sizes, "layout": layout, "window": window}


def _matmul_fields(match: re.Match[str]) -> dict[str, Any]:
    kind = parse_kind(match["kind"])
    *batch, m, n, k = _numbers(match["sizes"])
    if bool(batch) != (kind == "batch_matmul"):
        return {}
    return {"kind": kind, "m": m, "n": n, "k": k, "batch": prod(batch)}


def _conv_fields(match: re.Match[str]) -> dict[str, Any]:
    def pair(key: str, default: str) -> Pair:
        values = _numbers(match[key] or default)
        return values[0], values[-1]

    filters, height, width = _numbers(match["filter"])
    image = image_sizes(match["layout"], _numbers(match["image"]))
    window = Window(*image, (height, width), pair("s", "1"), pair("p", "0"), pair("d", "1"))
    return conv_fields(window, filters, match["layout"])


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("x")))
