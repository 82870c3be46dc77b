"""Operations and configs in words."""

from ..core.config import Config, Dispatch
from ..core.gpu_tiles import threads_of
from ..core.operation import Operation

_RECIPES = {
    "stock": "no annotation, so IREE chooses",
    "tiled": "the op as it is written, with tile sizes attached",
    "packed": "operands are copied into panels as wide as the register tile, then tiled",
    "blocked": "explicit loops: cache blocks around a register tile, packed just before use",
    "direct": "explicit loops that read each window of the image where it lies",
    "dot": "explicit loops with vectors along K, for a few rows or columns",
    "simt": "each GPU thread computes a tile of its own",
    "mma": "warps multiply on tensor cores, through mma.sync",
    "spirv": "each Vulkan invocation computes a tile of its own, from shared memory",
}
_NUMBERS = {
    "mr": "the register tile has {} rows",
    "nr": "the register tile has {} columns",
    "kr": "each turn of the inner loop does {} steps along K",
    "mc": "a block has {} rows",
    "nc": "a block has {} columns",
    "kc": "a block is {} deep along K",
    "prefetch": "the next tile of the result is fetched ahead",
    "gb": "{} workgroups share the batch",
    "gm": "{} workgroups share the rows",
    "gn": "{} workgroups share the columns",
    "slices": "K is cut into {} slices, whose sums are then added",
    "wm": "a workgroup computes {} rows",
    "wn": "a workgroup computes {} columns",
    "sm": "a warp computes {} rows",
    "sn": "a warp computes {} columns",
    "tm": "a thread computes {} rows",
    "tn": "a thread computes {} columns",
}
_WORDS = {
    ("mode", "default"): "with its default flags",
    ("mode", "o3"): "with --iree-opt-level=O3",
    ("mode", "data_tiling"): "with --iree-opt-data-tiling, which packs both operands",
    ("pack", "lhs"): "lhs is packed, and rhs read where it lies",
    ("pack", "rhs"): "rhs is packed, and lhs read where it lies",
    ("pack", "both"): "both operands are packed",
    ("order", "nm"): "a panel of rhs stays in the nearest cache while the rows pass it",
    ("promote", "both"): "both operands are staged in shared memory",
    ("pipeline", "tile_and_fuse"): "IREE's TileAndFuse pipeline lowers it",
    ("pipeline", "vector_distribute"): "IREE's VectorDistribute pipeline lowers it",
}


def explain(dispatch: Dispatch) -> list[tuple[str, str]]:
    """Each part of the dispatch, and what it means."""
    config = dispatch.config
    lines = [
        ("operation", _operation(dispatch.operation)),
        (config.recipe, _RECIPES.get(config.recipe, "")),
    ]
    lines += [(f"{knob}={value}", _knob(config, knob, value)) for knob, value in config.knobs]
    if config.recipe in ("simt", "mma", "spirv"):
        lines.append(("", f"so a workgroup has {threads_of(config)} threads"))
    return lines


def _knob(config: Config, knob: str, value: int | str) -> str:
    if isinstance(value, str):
        return _WORDS.get((knob, value), "")
    meaning = _NUMBERS.get(knob, "").format(value)
    return (
        meaning.replace("a block", "a workgroup")
        if config.recipe in ("tiled", "packed")
        else meaning
    )


def _operation(operation: Operation) -> str:
    lhs, rhs = ("×".join(map(str, shape)) for shape in (operation.lhs_shape, operation.rhs_shape))
    verb = "convolved with" if operation.window else "times"
    lhs += " transposed" * operation.lhs_transposed
    rhs += " transposed" * operation.rhs_transposed
    parts = [f"{lhs} {verb} {rhs}"]
    parts.append(f"{operation.input_type} summed in {operation.result_type}")
    parts += ["constant weights"] * operation.constant_weights
    parts += [f"then {', '.join(operation.tail)}"] * bool(operation.tail)
    return "; ".join([*parts, f"{operation.flops / 1e9:.3g} GFLOP"])
