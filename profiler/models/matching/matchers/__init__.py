"""The registry of matchers. Each is a module here, whose `READINGS` say what it can read."""

from importlib import import_module

from ..match import Reading

_MATCHERS = (
    "attention",
    "block_matmul",
    "cached_attention",
    "chain",
    "channel_scale",
    "channel_statistics",
    "conv",
    "free_matmul",
    "matmul",
    "pool",
    "quantize",
    "quantized",
    "resize",
    "rotary",
    "rows",
    "whole_ops",
)
READINGS: list[Reading] = sorted(
    (reading for name in _MATCHERS for reading in import_module(f"{__name__}.{name}").READINGS),
    key=lambda reading: reading.cost,
)
"""The readings of all the matchers, the cheapest first."""
