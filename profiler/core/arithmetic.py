"""Integer helpers for tiling."""


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def even_block(size: int, limit: int, multiple: int = 1) -> int:
    """A block of about `limit` that cuts `size` into near-equal parts, leaving no sliver."""
    return round_up(ceil_div(size, ceil_div(size, max(limit, 1))), multiple)
