"""Element types, by their MLIR names."""

from .errors import unknown

BYTES = {"f64": 8, "f32": 4, "f16": 2, "bf16": 2, "i32": 4, "i8": 1}

# (inputs, result). The result type is also the accumulator's.
TYPE_PAIRS = {
    "f32": ("f32", "f32"),
    "f64": ("f64", "f64"),
    "f16": ("f16", "f16"),
    "bf16": ("bf16", "bf16"),
    "f16:f32": ("f16", "f32"),
    "bf16:f32": ("bf16", "f32"),
    "i8:i32": ("i8", "i32"),
    "i32": ("i32", "i32"),
}


def is_float(element: str) -> bool:
    return not element.startswith("i")


def parse_type_pair(text: str) -> tuple[str, str]:
    """Read `f32` or `f16:f32`. `i8` has one result type, so it may stand alone."""
    parts = [part.strip() for part in text.lower().split(":")]
    if len(parts) == 2 and parts[0] == parts[1] and parts[0] in TYPE_PAIRS:
        parts.pop()
    key = "i8:i32" if parts == ["i8"] else ":".join(parts)
    if key not in TYPE_PAIRS:
        raise unknown("type", text, TYPE_PAIRS)
    return TYPE_PAIRS[key]
