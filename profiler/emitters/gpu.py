"""The GPU recipes: `simt` and `mma` for CUDA, and `spirv` for Vulkan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ..core.arithmetic import round_up
from ..core.config import Config, Dispatch
from ..core.gpu_tiles import MMA_SHAPE, SUBGROUP, slice_length, threads_of
from ..core.operation import Operation
from ..core.target import Target
from . import linalg
from .builder import Function, Tensor

_PIPELINES = {"tile_and_fuse": "TileAndFuse", "vector_distribute": "VectorDistribute"}
_INTRINSICS = {
    ("f16", "f32"): "NV_MMA_SYNC_F32_16x8x16_F16",
    ("f16", "f16"): "NV_MMA_SYNC_F16_16x8x16_F16",
    ("bf16", "f32"): "NV_MMA_SYNC_F32_16x8x16_BF16",
}

Annotate = Callable[[Function, Operation, Config], str]


def cuda_device_target(arch: str, features: str, shared_bytes: int) -> str:
    """A description of a GPU that IREE has no name for."""
    intrinsics = ", ".join(f"<{name}>" for name in _INTRINSICS.values())
    gpu = (
        f'#iree_gpu.target<arch = "{arch}", features = "{features}", wgp = <'
        "compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, "
        f"subgroup = shuffle|arithmetic, dot = dp4xi8toi32, mma = [{intrinsics}], "
        "subgroup_size_choices = [32], max_workgroup_sizes = [1024, 1024, 64], "
        f"max_thread_count_per_workgroup = 1024, max_workgroup_memory_bytes = {shared_bytes}, "
        "max_workgroup_counts = [2147483647, 65535, 65535]>>"
    )
    executable = f'"cuda", "cuda-nvptx-fb", {{iree_codegen.target_info = {gpu}}}'
    return f'#hal.device.target<"cuda", [#hal.executable.target<{executable}>]>'


def cuda(function: Function, dispatch: Dispatch, _: Target, lhs: Tensor, rhs: Tensor) -> Tensor:
    # TileAndFuse pads tiles as it loads them. VectorDistribute needs padded operands.
    pads_itself = dispatch.config.word("pipeline") != "vector_distribute"
    return _product(function, dispatch, (lhs, rhs), cuda_info, pads_itself)


def spirv(function: Function, dispatch: Dispatch, _: Target, lhs: Tensor, rhs: Tensor) -> Tensor:
    operation = dispatch.operation
    lhs = linalg.swap_last_dims(function, lhs) if operation.lhs_transposed else lhs
    rhs = linalg.swap_last_dims(function, rhs) if operation.rhs_transposed else rhs
    row_major = replace(dispatch, operation=replace(operation, layout="tt"))
    return _product(function, row_major, (lhs, rhs), _spirv_info, pads_itself=False)


def _product(
    function: Function,
    dispatch: Dispatch,
    operands: tuple[Tensor, Tensor],
    annotate: Annotate,
    pads_itself: bool,
) -> Tensor:
    operation, config = dispatch.operation, dispatch.config
    padded = operation
    if config.slices > 1 or not pads_itself:
        padded = replace(padded, k=slice_length(dispatch) * config.slices)
    if not pads_itself:
        m, n = round_up(operation.m, config["wm"]), round_up(operation.n, config["wn"])
        padded = replace(padded, m=m, n=n)
    lhs = linalg.pad(function, operands[0], padded.lhs_shape)
    rhs = linalg.pad(function, operands[1], padded.rhs_shape)
    split = linalg.split_reduction(function, padded.k, config.slices)
    product = linalg.matmul(
        function, padded, lhs, rhs, [annotate(function, padded, config), *split]
    )
    if padded.result_shape != operation.result_shape:
        product = linalg.keep_apart(function, product)
    return linalg.crop(function, product, operation.result_shape)


def cuda_info(function: Function, operation: Operation, config: Config) -> str:
    def sizes(batch: int, m: int, n: int, k: int) -> str:
        return linalg.int_list([batch] * operation.batched + [m, n, k])

    wm, wn, kr = config["wm"], config["wn"], config["kr"]
    pipeline = _PIPELINES[config.word("pipeline") or "tile_and_fuse"]
    fields = {"workgroup": sizes(1, wm, wn, 0), "reduction": sizes(0, 0, 0, kr)}
    if config.word("promote"):
        fields["promote_operands"] = "[0, 1]"
    if operation.m % wm or operation.n % wn or operation.k % kr:
        fields["padding"] = sizes(1, wm, wn, kr)
    if config.recipe == "simt":
        fields["thread"] = sizes(1, config["tm"], config["tn"], 0)
    else:
        intrinsic = _INTRINSICS[operation.input_type, operation.result_type]
        fields["mma_kind"] = f"#iree_gpu.mma_layout<{intrinsic}>"
        if pipeline == "VectorDistribute":
            basis = sizes(1, wm // config["sm"], wn // config["sn"], 1)
            fields["subgroup_basis"] = f"[{basis}, {list(range(3 + operation.batched))}]"
        else:  # These count intrinsics, not elements.
            m, n, k = MMA_SHAPE
            fields["subgroup"] = sizes(0, config["sm"] // m, config["sn"] // n, 0)
            fields["reduction"] = sizes(0, 0, 0, kr // k)
    translation = (
        f"#iree_gpu.pipeline<{pipeline}> workgroup_size = [{threads_of(config)}, 1, 1] "
        f"subgroup_size = {SUBGROUP}"
    )
    return _info(function, f"#iree_gpu.lowering_config<{_dictionary(fields)}>", translation)


def _spirv_info(function: Function, operation: Operation, config: Config) -> str:
    tiles = [1] * operation.batched + [config["wm"], config["wn"], config["kr"]]
    threads = [config["wn"] // config["tn"], config["wm"] // config["tm"], 1]
    return _info(
        function,
        f"#iree_codegen.lowering_config<tile_sizes = [{tiles}]>",
        f"#iree_gpu.spirv_pipeline<MatmulPromoteVectorize> workgroup_size = {threads}",
        ["pipeline_depth = 1", "store_stage = 1"],
    )


def _dictionary(fields: Mapping[str, str]) -> str:
    """Sorted, as the compiler prints it back."""
    return "{" + ", ".join(f"{key} = {value}" for key, value in sorted(fields.items())) + "}"


def _info(function: Function, lowering: str, translation: str, options: Sequence[str] = ()) -> str:
    function.evidence += [lowering, translation]
    return linalg.compilation_info(function, lowering, translation, options)
