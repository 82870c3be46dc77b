"""What each recipe needs of a config. Spaces keep to this; a file that was edited may not."""

from ..core.arithmetic import ceil_div
from ..core.config import Dispatch
from ..core.errors import ProfilerError, unknown
from ..core.operation import Operation
from ..core.target import Target
from ..core.words import K_GRANULE, Word

# Each recipe's backend, and the knobs that it cannot do without.
_NEEDS = {
    "stock": ("", ""),
    "tiled": ("cpu", "mr nr kr mc nc"),
    "packed": ("cpu", "mr nr mc nc"),
    "blocked": ("cpu", "mr nr kr nc kc"),
    "direct": ("cpu", "mr nr kr nc kc"),
    "dot": ("cpu", "mr nr kr"),
    "simt": ("cuda", "wm wn tm tn kr"),
    "mma": ("cuda", "wm wn sm sn kr"),
    "spirv": ("vulkan", "wm wn tm tn kr"),
}
_WORD_KNOBS = ("mode", "order", "pack", "pipeline", "promote")
# The loop recipes write out every multiplication of an unrolled tile.
_LARGEST_UNROLLED_TILE = 1 << 16


def check_knobs(dispatch: Dispatch, target: Target) -> None:
    config = dispatch.config
    if config.recipe not in _NEEDS:
        raise unknown("recipe", config.recipe, _NEEDS)
    backend, needed = _NEEDS[config.recipe]
    if backend not in ("", target.backend):
        problem = f"its recipe is for {backend}, not {target.backend}"
    elif odd := [k for k, value in config.knobs if isinstance(value, str) != (k in _WORD_KNOBS)]:
        problem = f"{odd[0]} has the wrong kind of value"
    elif missing := [knob for knob in needed.split() if not config[knob]]:
        problem = f"it lacks {', '.join(missing)}"
    elif config.recipe in ("blocked", "direct", "dot"):
        problem = _problem_of_loops(dispatch, target)
    else:
        problem = ""
    if problem:
        raise ProfilerError(f"{dispatch.name} is not a valid config: {problem}.")


def reads_in_place(operation: Operation, pack: str) -> bool:
    """Whether the operands that `blocked` leaves unpacked have the form that its tile reads."""
    operation = operation.flipped() if operation.is_transposed_vector_product else operation
    depth = Word.of(operation.input_type).depth
    rhs_is_across = not operation.rhs_transposed and operation.n > 1 and operation.k % depth == 0
    return (pack in ("lhs", "both") or depth == 1) and (pack in ("rhs", "both") or rhs_is_across)


def _problem_of_loops(dispatch: Dispatch, target: Target) -> str:
    operation, config, word = (
        dispatch.operation,
        dispatch.config,
        Word.of(dispatch.operation.input_type),
    )
    if config["mr"] * config["nr"] * config["kr"] > _LARGEST_UNROLLED_TILE:
        return "its register tile is too large"
    most_slices = ceil_div(operation.k, word.depth * K_GRANULE) if config.recipe == "blocked" else 1
    if config.slices > most_slices:
        return f"it can have at most {most_slices} slices"
    if config.recipe == "dot":
        return ""
    if config["nr"] * word.bytes % target.vector_bytes:
        return "nr must be a whole number of this target's vectors"
    if config.recipe == "blocked":
        can_read = reads_in_place(operation, config.word("pack"))
        return "" if can_read else "this type and layout need more packing"
    if not operation.window or word.depth > 1 or config.word("pack") != "rhs":
        return "direct is for a conv2d of any type but i8, with pack rhs"
    return f"kc must be a multiple of {operation.window.run}" * bool(
        config["kc"] % operation.window.run
    )
