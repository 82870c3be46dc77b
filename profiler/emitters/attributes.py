"""IREE's attributes that put a config on an op."""

from collections.abc import Mapping, Sequence

from ..core.arithmetic import ceil_div
from .builder import Function

PEELED_PIPELINE, MMT4D_PIPELINE = "DoubleTilingExpert", "Mmt4dTilingExpert"
MMA_INTRINSICS = {
    ("f16", "f32"): "NV_MMA_SYNC_F32_16x8x16_F16",
    ("f16", "f16"): "NV_MMA_SYNC_F16_16x8x16_F16",
    ("bf16", "f32"): "NV_MMA_SYNC_F32_16x8x16_BF16",
}
"""By the (inputs, result) that IREE has an mma.sync for."""


def compilation_info(
    function: Function, lowering_config: str, translation: str, options: Sequence[str] = ()
) -> str:
    if function.is_labelled:
        options = [f'dispatch_profiler = "{function.symbol}"', *options]
        function.evidence.append(options[0])
    translation += f", {{{', '.join(options)}}}" if options else ""
    return (
        "compilation_info = #iree_codegen.compilation_info<\n"
        f"      lowering_config = {lowering_config},\n"
        f"      translation_info = #iree_codegen.translation_info<pipeline = {translation}>>"
    )


def cpu_info(function: Function, loops: str, pipeline: str, **levels: Mapping[str, int]) -> str:
    """Write a `compilation_info` with tile sizes by loop letter. Other loops are not tiled."""
    text = ", ".join(
        f"{level} = {[sizes.get(loop, 0) for loop in loops]}" for level, sizes in levels.items()
    )
    function.evidence.append(text)
    options = ["enable_loop_peeling"] if pipeline == PEELED_PIPELINE else []
    lowering = f"#iree_cpu.lowering_config<{text}>"
    return compilation_info(function, lowering, f"#iree_cpu.pipeline<{pipeline}>", options)


def gpu_info(
    function: Function, lowering: str, translation: str, options: Sequence[str] = ()
) -> str:
    function.evidence += [lowering, translation]
    return compilation_info(function, lowering, translation, options)


def gpu_lowering_config(fields: Mapping[str, object]) -> str:
    """The entries are sorted, as the compiler prints them back."""
    entries = ", ".join(f"{key} = {value}" for key, value in sorted(fields.items()))
    return f"#iree_gpu.lowering_config<{{{entries}}}>"


def split_reduction(function: Function, k: int, slices: int) -> list[str]:
    """Write the attribute that cuts a reduction of `k` into slices. The last may be shorter."""
    if slices == 1:
        return []
    function.evidence.append("split_reduction_mapping")
    return [f"iree_linalg_ext.split_reduction = [{ceil_div(k, slices)} : index]"]


def cuda_device_target(arch: str, features: str, shared_bytes: int) -> str:
    """Describe a GPU that IREE has no name for."""
    intrinsics = ", ".join(f"<{name}>" for name in MMA_INTRINSICS.values())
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
