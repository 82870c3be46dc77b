"""Attention over a cache, which stays one op in a model: a call to a function without a body.

Written out in linalg, it could not be told to update its caches in place.
"""

from collections.abc import Sequence

from ...core.sizes import Shape, highest
from ...operations.cached_attention import CachedAttention
from .ir import Op, element_of

CACHED_ATTENTION = "CachedAttention"
"""This names the importer's op, and starts the name of each such function."""
FORM = ("scale", "soft_cap", "window")
"""The op has these attributes. Its operands and results are the operation's."""


def is_cached_attention(op: Op) -> bool:
    return op.name == "util.call" and op.attributes["callee"].value.startswith(CACHED_ATTENTION)


def operation_of(op: Op, shapes: Sequence[Shape]) -> CachedAttention:
    """Describe a call whose operands have these shapes."""
    (batch, queries, width), (_, key_heads, keys, depth) = shapes[:2]
    rows, half = shapes[6] if shapes[6:] else (0, 0)
    return CachedAttention.sized(
        CachedAttention.kinds[0],
        batch=batch,
        heads=highest(width) // highest(depth),
        queries=queries,
        keys=keys,
        depth=depth,
        key_heads=key_heads,
        value_depth=depth,
        cache_element=element_of(op.operands[1]),
        rotated=2 * half,
        table_rows=rows,
        **{name: op.attributes[name].value for name in FORM},
    )
