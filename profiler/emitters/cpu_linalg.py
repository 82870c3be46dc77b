"""The CPU recipes that stay in linalg and steer IREE's tiling: `tiled` and `packed`."""

from collections.abc import Mapping

from ..core.arithmetic import ceil_div
from ..core.config import Config, Dispatch
from ..core.target import Target
from . import linalg
from .builder import Function, Tensor

_PEELED, _MMT4D = "DoubleTilingExpert", "Mmt4dTilingExpert"


def annotation(function: Function, loops: str, pipeline: str, **levels: Mapping[str, int]) -> str:
    """`compilation_info` with tile sizes given by loop letter; other loops are not tiled."""
    text = ", ".join(
        f"{level} = {linalg.int_list([sizes.get(loop, 0) for loop in loops])}"
        for level, sizes in levels.items()
    )
    function.evidence.append(text)
    lowering, options = f"#iree_cpu.lowering_config<{text}>", ["enable_loop_peeling"]
    translation = f"#iree_cpu.pipeline<{pipeline}>"
    return linalg.compilation_info(function, lowering, translation, options * (pipeline == _PEELED))


def tiles_of(function: Function, config: Config, loops: str) -> str:
    return annotation(
        function,
        loops,
        _PEELED,
        distribution={"b": 1, "m": config["mc"], "n": config["nc"]},
        vector_common_parallel={"b": 1, "m": config["mr"], "n": config["nr"]},
        vector_reduction={"k": config["kr"]},
    )


def tiled(function: Function, dispatch: Dispatch, _: Target, lhs: Tensor, rhs: Tensor) -> Tensor:
    """The op as the user wrote it, with tiles attached."""
    operation, config = dispatch.operation, dispatch.config
    info = tiles_of(function, config, "bmnk" if operation.batched else "mnk")
    split = linalg.split_reduction(function, operation.k, config.slices)
    return linalg.matmul(function, operation, lhs, rhs, [info, *split])


def packed(function: Function, dispatch: Dispatch, _: Target, lhs: Tensor, rhs: Tensor) -> Tensor:
    """Copy operands into panels as wide as the register tile, so the inner loop reads in order."""
    form = _pack_both if dispatch.config.word("pack") == "both" else _pack_rhs
    return form(function, dispatch, lhs, rhs)


def _pack_rhs(function: Function, dispatch: Dispatch, lhs: Tensor, rhs: Tensor) -> Tensor:
    operation, config = dispatch.operation, dispatch.config
    lhs_dims, rhs_dims, _ = linalg.operand_dims(operation)
    b, nr = "b" * operation.batched, config["nr"]
    panels = linalg.pack(function.weights, rhs, rhs_dims, b + "nk", {"n": nr})
    shape = (*operation.result_shape[:-1], ceil_div(operation.n, nr), nr)
    loops = b + "pmlk"  # panel, row, lane, depth
    info = annotation(
        function,
        loops,
        _PEELED,
        distribution={"b": 1, "p": ceil_div(config["nc"], nr), "m": config["mc"]},
        vector_common_parallel={"b": 1, "p": 1, "m": config["mr"], "l": nr},
        vector_reduction={"k": config["kr"]},
    )
    product = linalg.contraction(
        function,
        loops,
        (lhs_dims, b + "pkl", b + "mpl"),
        (lhs, panels, function.zeros(shape, operation.result_type)),
        [info, *linalg.split_reduction(function, operation.k, config.slices)],
    )
    return linalg.crop(function, linalg.merge_last_dims(function, product), operation.result_shape)


def _pack_both(function: Function, dispatch: Dispatch, lhs: Tensor, rhs: Tensor) -> Tensor:
    operation, config = dispatch.operation, dispatch.config
    lhs_dims, rhs_dims, _ = linalg.operand_dims(operation)
    b, mr, nr = "b" * operation.batched, config["mr"], config["nr"]
    rows = linalg.pack(function, lhs, lhs_dims, b + "mk", {"m": mr, "k": 1})
    columns = linalg.pack(function.weights, rhs, rhs_dims, b + "nk", {"n": nr, "k": 1})
    out = function.zeros((*rows.shape[:-3], columns.shape[-4], mr, nr), operation.result_type)
    info = _mmt4d_annotation(function, b, config)
    op = "linalg.batch_mmt4d" if operation.batched else "linalg.mmt4d"
    product = linalg.named(function, op, rows, columns, out, [info])
    return linalg.unpack(function, product, operation.result_shape)


def _mmt4d_annotation(function: Function, batch: str, config: Config) -> str:
    mr, nr = config["mr"], config["nr"]
    return annotation(
        function,
        batch + "MNKmnk",
        _MMT4D,
        distribution={"b": 1, "M": ceil_div(config["mc"], mr), "N": ceil_div(config["nc"], nr)},
        vector_common_parallel={"b": 1, "M": 1, "N": 1, "m": mr, "n": nr},
        vector_reduction={"K": 1, "k": 1},
    )
