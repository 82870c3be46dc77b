"""Element types, by their MLIR names."""

from .arithmetic import ceil_div

BITS = {"f64": 64, "f32": 32, "f16": 16, "bf16": 16, "tf32": 32}
BITS |= {"i64": 64, "i32": 32, "i16": 16, "i8": 8, "ui8": 8, "i4": 4, "ui4": 4}
BYTES = {element: bits // 8 for element, bits in BITS.items() if bits >= 8}
SIGNIFICAND_BITS = {"f64": 53, "f32": 24, "tf32": 11, "f16": 11, "bf16": 8}


def is_float(element: str) -> bool:
    return element in SIGNIFICAND_BITS


def bytes_of(count: int, element: str) -> int:
    """Elements smaller than a byte are packed together."""
    return ceil_div(count * BITS[element], 8)


def range_of(element: str) -> range:
    """Return the values that an integer type can hold."""
    count = 1 << BITS[element]
    return range(count) if element.startswith("u") else range(-count // 2, count // 2)


def middle_of(element: str) -> int:
    """Return the zero point of symmetric quantisation."""
    return range_of(element)[len(range_of(element)) // 2]
