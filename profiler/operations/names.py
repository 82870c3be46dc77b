"""Reading the sizes in an operation's name."""

from ..core.errors import ProfilerError
from ..core.sizes import Size, ranged

SIZE_PATTERN = r"\d{1,18}"
RANGE_PATTERN = rf"{SIZE_PATTERN}(?:\.\.{SIZE_PATTERN})?"
SHAPE_PATTERN = f"{RANGE_PATTERN}(?:x{RANGE_PATTERN})*"


def parse_shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("x")))


def parse_sizes_of_name(text: str) -> list[Size]:
    """Read sizes joined by x. Each is a number, or a range such as 1..512."""
    sizes = []
    for place, part in enumerate(text.split("x")):
        low, *rest = map(int, part.split(".."))
        if rest and rest[0] < low:
            raise ProfilerError(f"the range {part} is empty. Write its lower end first.")
        sizes.append(ranged(f"%size{place}", low, rest[0]) if rest else low)
    return sizes
