"""CUDA targets and their compiler flags."""

from collections.abc import Mapping

from ...core.errors import ProfilerError
from ...core.target import Runtime, Target
from ...emitters.attributes import cuda_device_target
from ..base import Backend
from .architectures import ARCHITECTURES, limit_broken, supported_name
from .driver import driver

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
        gpus = driver().gpus if arch is None else ()
        return Target(
            "cuda", supported_name(arch or (gpus[index].arch if gpus[index:] else "sm_80"))
        )

    def target_flags(self, target: Target) -> list[str]:
        if target.arch == "sm_90":  # IREE does not know the name.
            described = cuda_device_target("sm_90", "+ptx80", ARCHITECTURES["sm_90"].shared_bytes)
            return [f"--iree-hal-target-device={described}"]
        return ["--iree-hal-target-device=cuda", f"--iree-cuda-target={target.arch}"]

    def runtime(self, target: Target, index: int) -> Runtime:
        found = driver()
        if not found.gpus:
            raise ProfilerError(
                f"cannot run CUDA kernels: {found.problem}. `generate` and `compile` work here; "
                "copy generated/ to a machine with a GPU to profile it, or use --device=cpu."
            )
        if index >= len(found.gpus):
            names = ", ".join(f"cuda:{i} ({gpu.name})" for i, gpu in enumerate(found.gpus))
            raise ProfilerError(f"there is no cuda:{index}. Choose from: {names}.")
        gpu = found.gpus[index]
        if supported_name(gpu.arch) != target.arch:
            raise ProfilerError(
                f"the target is {target.arch}, and cuda:{index} ({gpu.name}) is {gpu.arch}. "
                f"Generate again with --cuda-arch={gpu.arch}."
            )
        # IREE loads the unversioned name, which only a development kit provides, often as a stub.
        aliases = (("libcuda.so", found.library),) if found.library else ()
        return Runtime("cuda", gpu.name, index, (), gpu.l2_bytes, library_aliases=aliases)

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
