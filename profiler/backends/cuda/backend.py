"""CUDA targets and their compiler flags."""

import re
from collections.abc import Mapping

from ...core.errors import ProfilerError
from ...core.target import Runtime, Target
from ...emitters.attributes import cuda_device_target
from ...runtime.cuda import (
    HOPPER_ONLY,
    TENSOR_MAPS,
    TENSOR_MAPS_DRIVER,
    driver,
    gpu_for,
    library_aliases,
)
from ..base import Backend
from .architectures import ARCHITECTURES, limit_broken, supported_name

_TOLERATED_SPILL_BYTES = 128
# Work that keeps a fast GPU busy for some milliseconds, which hides a call's cost.
_FLOPS_A_CALL = 5e11


def has_usable_gpu() -> bool:
    try:
        return bool(driver().gpus and supported_name(driver().gpus[0].arch))
    except ProfilerError:
        return False


class CudaBackend(Backend):
    default_suite = "cuda"
    default_max_configs = 12

    def arch_name(self, text: str) -> str:
        return supported_name(text)

    def target(self, arch: str | None, threads: int | None, index: int) -> Target:
        gpus = driver().gpus[index:] if arch is None else ()
        name = supported_name(arch or (gpus[0].arch if gpus else "sm_80"))
        if gpus:
            is_hopper = gpus[0].arch == "sm_90"
            has_tensor_maps = driver().version >= TENSOR_MAPS_DRIVER
        else:
            is_hopper = bool(re.search(r"9\.?0a", arch or "", re.IGNORECASE))
            has_tensor_maps = TENSOR_MAPS in (arch or "").lower()
        features = (HOPPER_ONLY, TENSOR_MAPS) if has_tensor_maps else (HOPPER_ONLY,)
        return Target("cuda", name, features=features if is_hopper else ())

    def target_flags(self, target: Target) -> list[str]:
        if target.arch == "sm_90":  # IREE does not know the name.
            name = HOPPER_ONLY if HOPPER_ONLY in target.features else "sm_90"
            ptx = TENSOR_MAPS if TENSOR_MAPS in target.features else "ptx80"
            described = cuda_device_target(name, f"+{ptx}", ARCHITECTURES["sm_90"].shared_bytes)
            return [f"--iree-hal-target-device={described}"]
        return ["--iree-hal-target-device=cuda", f"--iree-cuda-target={target.arch}"]

    def runtime(self, target: Target, index: int) -> Runtime:
        gpu = gpu_for(target.arch, target.features, index)
        return Runtime("cuda", gpu.name, index, (), gpu.l2_bytes, library_aliases=library_aliases())

    def repeats(self, flops: int, size_bytes: int) -> int:
        wanted = _FLOPS_A_CALL / max(flops, 100 * size_bytes)
        return next((count for count in (8, 16, 32, 64) if count >= wanted), 128)

    def review(self, target: Target, facts: Mapping[str, int]) -> tuple[dict[str, int], str]:
        if not facts:
            return {}, ""
        launch = facts["threads"], facts["shared_bytes"]
        known = dict(facts)
        if "registers" in facts:
            architecture = ARCHITECTURES[target.arch]
            known["occupancy"] = architecture.occupancy_percent(*launch, facts["registers"])
        return known, limit_broken(target.arch, *launch)

    def reason_to_prune(self, facts: Mapping[str, int]) -> str:
        if facts.get("spill_bytes", 0) > _TOLERATED_SPILL_BYTES:
            return f"it spills {facts['spill_bytes']} bytes of registers"
        return "no workgroup of it fits on an SM" if facts.get("occupancy") == 0 else ""
