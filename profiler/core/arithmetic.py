"""Integer helpers for tiling."""


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def even_block(size: int, limit: int, multiple: int = 1) -> int:
    """Return a block size near `limit` that cuts `size` into parts of nearly equal size."""
    return round_up(ceil_div(size, ceil_div(size, max(limit, 1))), multiple)
