"""What a GPU config's knobs imply. The emitters and the backends' rules both read them here.

Tiles count elements: `wm` × `wn` for a workgroup, `sm` × `sn` for a subgroup, `tm` × `tn` for a
thread, and `kr` of K in each step.
"""

from .arithmetic import ceil_div, round_up
from .config import Config, Dispatch

SUBGROUP = 32
MMA_SHAPE = (16, 8, 16)
MMA_TYPES = (("f16", "f32"), ("f16", "f16"), ("bf16", "f32"))
"""The (inputs, result) that IREE has an mma.sync for."""


def inner_tile(config: Config) -> tuple[int, int]:
    return (config["sm"], config["sn"]) if config.recipe == "mma" else (config["tm"], config["tn"])


def threads_of(config: Config) -> int:
    """The workgroup size that the tiles need."""
    rows, columns = inner_tile(config)
    owners = (config["wm"] // rows) * (config["wn"] // columns)
    return owners * SUBGROUP if config.recipe == "mma" else owners


def slice_length(dispatch: Dispatch) -> int:
    """How much of K each slice has, once K is padded so that all have whole steps."""
    config = dispatch.config
    return round_up(ceil_div(dispatch.operation.k, config.slices), config["kr"])
