"""The processors that can be named, with what our recipes and IREE's code need of them."""

from dataclasses import dataclass, replace

from .host import TYPICAL_CACHES


@dataclass(frozen=True)
class Architecture:
    features: tuple[str, ...]
    """Features are spelled as in Linux's /proc/cpuinfo."""
    vector_bytes: int
    vector_registers: int
    cache_bytes: tuple[int, ...]
    triple: str
    llvm_cpu: str


FAMILIES = {
    "avx512": Architecture(
        ("avx512bw", "avx512dq", "avx512f", "avx512vl"),
        64, 32, (32 << 10, 1 << 20, 32 << 20), "x86_64", "x86-64-v4",
    ),
    "avx2": Architecture(("avx2", "fma"), 32, 16, TYPICAL_CACHES, "x86_64", "x86-64-v3"),
    "neon": Architecture(("asimd",), 16, 32, (64 << 10, 1 << 20, 16 << 20), "aarch64", "generic"),
}  # fmt: skip
"""The widest family comes first, so that a host takes the first one that it supports."""

_ICE_LAKE = "avx512_vnni avx512vbmi"
_SAPPHIRE_RAPIDS = f"{_ICE_LAKE} avx512_bf16 avx512_fp16 avx_vnni"
_ARM_MATRICES = "asimddp bf16 i8mm"
# The family, the further features, the first two caches in KiB, and LLVM's names.
_MODELS = [
    ("avx2", "", 32, 256, "haswell broadwell skylake"),
    ("avx2", "", 32, 512, "znver1 znver2 znver3"),
    ("avx2", "avx_vnni", 48, 1280, "alderlake raptorlake meteorlake arrowlake lunarlake"),
    ("avx2", "avx_vnni", 32, 1024, "gracemont sierraforest"),
    ("avx512", "", 32, 1024, "skylake-avx512"),
    ("avx512", "avx512_vnni", 32, 1024, "cascadelake cooperlake"),
    ("avx512", _ICE_LAKE, 48, 512, "icelake-client rocketlake"),
    ("avx512", _ICE_LAKE, 48, 1280, "icelake-server tigerlake"),
    ("avx512", f"{_ICE_LAKE} avx512_bf16", 32, 1024, "znver4"),
    ("avx512", f"{_ICE_LAKE} avx512_bf16 avx_vnni", 48, 1024, "znver5"),
    ("avx512", _SAPPHIRE_RAPIDS, 48, 2048, "sapphirerapids emeraldrapids graniterapids"),
    ("neon", "", 32, 512, "cortex-a53 cortex-a57 cortex-a72 cortex-a73"),
    ("neon", "asimddp", 32, 256, "cortex-a55"),
    ("neon", "asimddp", 64, 512, "cortex-a75 cortex-a76 cortex-a77 cortex-a78 cortex-a78ae"),
    ("neon", "asimddp", 64, 1024, "cortex-x1 neoverse-n1"),
    ("neon", "asimddp", 128, 4096, "apple-m1"),
    ("neon", _ARM_MATRICES, 32, 256, "cortex-a510 cortex-a520"),
    ("neon", _ARM_MATRICES, 64, 512, "cortex-a710 cortex-a715 cortex-a720 cortex-a725"),
    ("neon", _ARM_MATRICES, 64, 1024, "cortex-x2 cortex-x3 cortex-x4 cortex-x925"),
    ("neon", _ARM_MATRICES, 64, 1024, "neoverse-n2 neoverse-n3 ampere1"),
    ("neon", _ARM_MATRICES, 64, 1024, "neoverse-v1 neoverse-v2 neoverse-v3 grace"),
    ("neon", _ARM_MATRICES, 128, 4096, "apple-m2 apple-m3 apple-m4"),
]
ARCHITECTURES = FAMILIES | {
    name: replace(
        FAMILIES[family],
        features=tuple(sorted([*FAMILIES[family].features, *features.split()])),
        cache_bytes=(first << 10, second << 10, FAMILIES[family].cache_bytes[2]),
        llvm_cpu=name,
    )
    for family, features, first, second, names in _MODELS
    for name in names.split()
}
ARCHITECTURES["x86-64-v2"] = Architecture((), 16, 16, TYPICAL_CACHES, "x86_64", "x86-64-v2")
