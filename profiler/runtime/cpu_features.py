"""Which instruction sets a module's code may use, and which of them this CPU has.

Features have LLVM's names. The tables leave out those that LLVM never generates code for by
itself, such as system, cache-control, AES and AMX instructions: hypervisors often hide them.
"""

import ctypes
import mmap
import platform
import re
import subprocess
from dataclasses import dataclass
from functools import cache
from typing import Any

_EAX, _EBX, _ECX, _EDX = range(4)
_APX = ("egpr", "ndd", "ccmp", "nf", "cf", "zu", "ppx", "push2pop2", "jmpabs")
# Each key is a CPUID leaf, a subleaf and a register, and each value has the features' bits in it.
X86_BITS = {
    (1, 0, _ECX): {
        "sse3": 0, "pclmul": 1, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20,
        "crc32": 20, "movbe": 22, "popcnt": 23, "avx": 28, "f16c": 29,
    },
    (7, 0, _EBX): {
        "bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "adx": 19,
        "avx512ifma": 21, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31,
    },
    (7, 0, _ECX): {
        "avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "vpclmulqdq": 10, "avx512vnni": 11,
        "avx512bitalg": 12, "avx512vpopcntdq": 14,
    },
    (7, 0, _EDX): {"avx512fp16": 23},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5, "avxifma": 23},
    (7, 1, _EDX): {
        "avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10, "avx10.1": 19, "avx10.2": 19,
        **dict.fromkeys(_APX, 21),
    },
    (0x80000001, 0, _ECX): {"sahf": 0, "lzcnt": 5, "sse4a": 6, "xop": 11, "fma4": 16, "tbm": 21},
}  # fmt: skip
_OSXSAVE_BIT, _AVX10_LEAF = 27, 0x24
# The system must save a feature's registers too. These are their bits in XCR0, by name prefix.
_SAVED_STATE = {
    ("avx", "fma", "f16c", "xop", "vpclmulqdq"): 0x6,
    ("avx512", "avx10"): 0xE0,
    _APX: 1 << 19,
}
# /proc/cpuinfo omits several features, so the CPU is asked. This is void(leaf, subleaf, out[4]).
_CPUID = bytes.fromhex(
    "53 4989d0 89f8 89f1"  # push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi
    "0fa2"  # cpuid
    "418900 41895804 41894808 4189500c"  # Store eax, ebx, ecx and edx at r8.
    "5b c3"  # pop rbx; ret
)
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret

_HWCAP, _HWCAP2 = 16, 26
# Each feature has Linux's auxiliary vector entry and its bit there, and then Arm's name for it.
ARM_BITS = {
    "lse": (_HWCAP, 8, "LSE"),
    "fullfp16": (_HWCAP, 10, "FP16"),
    "rdm": (_HWCAP, 12, "RDM"),
    "complxnum": (_HWCAP, 14, "FCMA"),
    "rcpc": (_HWCAP, 15, "LRCPC"),
    "sha3": (_HWCAP, 17, "SHA3"),
    "dotprod": (_HWCAP, 20, "DotProd"),
    "sve": (_HWCAP, 22, "SVE"),
    "fp16fml": (_HWCAP, 23, "FHM"),
    "sve2": (_HWCAP2, 1, "SVE2"),
    "i8mm": (_HWCAP2, 13, "I8MM"),
    "bf16": (_HWCAP2, 14, "BF16"),
    "cssc": (_HWCAP2, 34, "CSSC"),
    "mops": (_HWCAP2, 43, "MOPS"),
}
_CHECKED = {*ARM_BITS, *(name for bits in X86_BITS.values() for name in bits)}
# IREE keeps the target that it gave LLVM in the module, in the message for a missing device.
_TARGET = re.compile(rb'cpu_features = "([^"]*)"[^\0]{0,2000}?target_triple = "(\w+)')


@dataclass(frozen=True)
class InstructionSet:
    machine: str
    features: frozenset[str]

    def lacks(self, needed: "InstructionSet") -> list[str]:
        """List what code for `needed` may use and this instruction set does not have."""
        if needed.machine != self.machine:
            return [needed.machine]
        return sorted(needed.features - self.features)


def needed_by(module: bytes | mmap.mmap) -> InstructionSet | None:
    """Read what LLVM enabled for a compiled module. One with no CPU code gives None."""
    if not (found := _TARGET.search(module)):
        return None
    # Each is "+name" or "-name", and a later one overrides an earlier.
    signs = {each[1:]: each[:1] for each in found[1].decode(errors="replace").split(",")}
    enabled = {name for name, sign in signs.items() if sign == "+"}
    return InstructionSet(_machine(found[2].decode()), frozenset(enabled & _CHECKED))


@cache
def this_cpu() -> InstructionSet:
    machine, features = _machine(platform.machine()), set[str]()
    if machine == "x86_64":
        features = _x86_features()
    elif machine == "aarch64":
        features = _arm_features()
    return InstructionSet(machine, frozenset(features))


def _machine(name: str) -> str:
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)


def _x86_features() -> set[str]:
    ask = _native_function(_CPUID, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_void_p)

    def cpuid(leaf: int, subleaf: int = 0) -> list[int]:
        registers = (ctypes.c_uint32 * 4)()
        ask(leaf & 0x80000000, 0, registers)
        if leaf > registers[_EAX]:  # Past its last leaf, a CPU answers with another leaf's data.
            return [0] * 4
        ask(leaf, subleaf, registers)
        return list(registers)

    features = set()
    for (leaf, subleaf, register), bits in X86_BITS.items():
        word = cpuid(leaf, subleaf)[register]
        features |= {name for name, bit in bits.items() if word >> bit & 1}
    if cpuid(_AVX10_LEAF)[_EBX] & 0xFF < 2:
        features.discard("avx10.2")
    saved = _native_function(_XGETBV)() if cpuid(1)[_ECX] >> _OSXSAVE_BIT & 1 else 0
    for prefixes, state in _SAVED_STATE.items():
        if saved & state != state:
            features = {name for name in features if not name.startswith(prefixes)}
    return features


def _native_function(code: bytes, *argument_types: Any) -> Any:
    """Make machine code callable. IREE's own loader needs the same permission."""
    page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    page.write(code)
    address = ctypes.addressof(ctypes.c_char.from_buffer(page))
    protection = mmap.PROT_READ | mmap.PROT_EXEC
    if ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), len(page), protection):
        raise PermissionError("this process may not map executable memory, which IREE needs")
    function: Any = ctypes.CFUNCTYPE(ctypes.c_uint32, *argument_types)(address)
    function.page = page
    return function


def _arm_features() -> set[str]:
    if platform.system() == "Darwin":
        listed = subprocess.run(["sysctl", "hw.optional.arm"], capture_output=True, text=True)
        return {name for name, (*_, arm) in ARM_BITS.items() if f".FEAT_{arm}: 1" in listed.stdout}
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype = ctypes.c_ulong
    return {name for name, (entry, bit, _) in ARM_BITS.items() if getauxval(entry) >> bit & 1}
