"""CPU targets and their compiler flags."""

from collections.abc import Iterable, Sequence

from ...core.errors import ProfilerError, unknown
from ...core.limits import usable_cpu_count
from ...core.target import Runtime, Target
from ...runtime.options import MAX_THREADS
from ..base import Backend
from .architectures import ARCHITECTURES, FAMILIES
from .host import host, timing_cpus

_ALIASES = {
    "avx-512": "avx512",
    "x86-64-v4": "avx512",
    "x86-64-v3": "avx2",
    "aarch64": "neon",
    "arm64": "neon",
    "native": "host",
}
_STOCK_FLAGS = {
    "default": [],
    "o3": ["--iree-opt-level=O3"],
    "data_tiling": ["--iree-opt-data-tiling"],
}


class CpuBackend(Backend):
    default_max_configs = 9

    def arch_name(self, text: str) -> str:
        name = _ALIASES.get(text.strip().lower(), text.strip().lower())
        if name not in ("host", *ARCHITECTURES):
            raise unknown("CPU architecture", text, ["host", *ARCHITECTURES])
        return name

    def target(self, arch: str | None, threads: int | None, index: int) -> Target:
        threads = 1 if threads is None else threads
        if not 1 <= threads <= MAX_THREADS:
            raise ProfilerError(f"--threads must be from 1 to {MAX_THREADS}, not {threads}.")
        name = self.arch_name(arch or "host")
        if name == "host":
            cpu = host()
            runnable = [a for a in FAMILIES.values() if set(a.features) <= set(cpu.features)]
            vectors = (
                (runnable[0].vector_bytes, runnable[0].vector_registers) if runnable else (16, 16)
            )
            return Target("cpu", name, cpu.model, cpu.features, threads, *vectors, cpu.cache_bytes)
        known = ARCHITECTURES[name]
        vectors = (known.vector_bytes, known.vector_registers)
        return Target("cpu", name, "", known.features, threads, *vectors, known.cache_bytes)

    def target_flags(self, target: Target) -> list[str]:
        flags = [
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
        ]
        if target.arch == "host":
            return [*flags, "--iree-llvmcpu-target-cpu=host"]
        known = ARCHITECTURES[target.arch]
        return [
            *flags,
            f"--iree-llvmcpu-target-triple={known.triple}-unknown-unknown-eabi-elf",
            f"--iree-llvmcpu-target-cpu={known.llvm_cpu}",
        ]

    def stock_flags(self, target: Target) -> dict[str, list[str]]:
        return {mode: self.target_flags(target) + flags for mode, flags in _STOCK_FLAGS.items()}

    def model_flags(self, flags: Sequence[str]) -> list[str]:
        # O3's fusions outgrow the default limit of 32 KiB on a transformer.
        if _STOCK_FLAGS["o3"][0] in flags:
            return [*flags, "--iree-llvmcpu-stack-allocation-limit=131072"]
        return list(flags)

    def check_elements(self, name: str, elements: Iterable[str]) -> None:
        if "tf32" in elements:
            raise ProfilerError(f"only CUDA has tf32, the type of {name}. Use f32.")

    def check_stored(self, target: Target) -> None:
        super().check_stored(target)
        counts = (target.threads, target.vector_registers, *target.cache_bytes)
        if target.vector_bytes not in (16, 32, 64) or not all(
            type(n) is int and n > 0 for n in counts
        ):
            raise ValueError(target)

    def check_compilable(self, target: Target) -> None:
        cpu = host()
        if target.arch == "host" and (target.model, target.features) != (cpu.model, cpu.features):
            raise ProfilerError(
                f"these configs are for the host CPU {target.model!r}, and this machine has "
                f"{cpu.model!r} with other features. Make them here, or with --cpu-arch."
            )

    def runtime(self, target: Target, index: int) -> Runtime:
        self.check_compilable(target)
        cpu = host()
        if missing := sorted(set(target.features) - set(cpu.features)):
            raise ProfilerError(
                f"the target is {target.arch}, and this CPU ({cpu.model}) lacks "
                f"{', '.join(missing)}. Profile on a machine that has it, or generate again "
                "without --cpu-arch."
            )
        if target.threads > usable_cpu_count():
            raise ProfilerError(
                f"the target has {target.threads} threads, and {usable_cpu_count()} CPUs are "
                "usable here. Use a smaller --threads."
            )
        return Runtime(
            target.driver, cpu.model, 0, timing_cpus(target.threads), max(cpu.cache_bytes)
        )
