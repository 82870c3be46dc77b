"""Flags that several commands share, with one name and one meaning."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..core.errors import unknown

GeneratedDir = Annotated[
    Path, Option("--generated-dir", metavar="DIR", help="The folder that holds generated/.")
]
Kinds = Annotated[
    list[str] | None,
    Option(
        "--operation-kind",
        "--op-kind",
        metavar="LIST",
        help="Kinds of operation, such as matmul, batch_matmul, conv2d and softmax; or all.",
    ),
]
Patterns = Annotated[
    list[str] | None,
    Option(
        "--dispatches",
        metavar="PATTERNS",
        help="Keep the dispatches whose names hold a pattern's *-separated pieces, in order.",
    ),
]
Ignored = Annotated[
    list[str] | None,
    Option("--ignore-dispatches", metavar="PATTERNS", help="Leave out the dispatches that match."),
]

Operations = Annotated[
    list[str] | None,
    Argument(
        metavar="[OPERATION]...",
        help="Names such as matmul_512x512x512_f32 or conv2d_nhwc_1x56x56x64_64x3x3_s1_p1_f32.",
    ),
]
Suite = Annotated[
    str | None,
    Option(
        "--suite", metavar="NAME|FILE", help="default, smoke, bert, llm, resnet, cuda, or a file."
    ),
]
_SIZES = "a comma list of sizes and start:end:step ranges, the end excluded"
ProblemM = Annotated[str | None, Option("--problem-m", metavar="SIZES", help=f"M: {_SIZES}.")]
ProblemN = Annotated[str | None, Option("--problem-n", metavar="SIZES", help="N, likewise.")]
ProblemK = Annotated[str | None, Option("--problem-k", metavar="SIZES", help="K, likewise.")]
ProblemBatch = Annotated[
    str | None, Option("--problem-batch", metavar="SIZES", help="The batch size, likewise.")
]
Dtype = Annotated[
    str | None,
    Option("--dtype", metavar="LIST", help="f32, f64, f16, bf16, i32, f16:f32, bf16:f32, i8:i32."),
]
Layout = Annotated[
    str | None,
    Option("--layout", metavar="LIST", help="tt, tn, nt, nn (t is row-major); nhwc, nchw."),
]
Slices = Annotated[
    str | None,
    Option("--split-k-slices", metavar="SIZES", help="Slice counts for matmul_splitk."),
]

Device = Annotated[
    str | None,
    Option(
        "--device",
        "--iree-hal-target-backends",
        metavar="NAME",
        help="cpu, cuda, cuda:N or vulkan. A new target is CUDA if there is a GPU, else the CPU.",
    ),
]
CudaArch = Annotated[
    str | None,
    Option(
        "--cuda-arch",
        "--iree-hal-cuda-llvm-target-arch",
        metavar="NAME",
        help="sm_80, sm_86, sm_89, sm_90 or sm_120. By default the GPU's, or sm_80 without one.",
    ),
]
UseMmaSync = Annotated[
    bool, Option("--use-mma-sync", help="No effect: tensor cores are always used through mma.sync.")
]
CpuArch = Annotated[
    str | None,
    Option(
        "--cpu-arch",
        metavar="NAME",
        help="host (the default), avx2, avx512, neon, or LLVM's name. tune-model takes a list.",
    ),
]
Threads = Annotated[
    int | None,
    Option("--threads", metavar="N", help="CPU threads that a kernel uses; 1 by default."),
]

Jobs = Annotated[
    int | None,
    Option("-j", "--num-cpu", metavar="N", help="Compilers at once; by default, one for each CPU."),
]
ForceCompile = Annotated[bool, Option("--force-compile", help="Ignore the compile cache.")]
BinDir = Annotated[
    Path | None,
    Option("--iree-bin-dir", metavar="DIR", help="Use the iree-compile in this folder."),
]
CompileTimeout = Annotated[
    float,
    Option("--compile-timeout", metavar="SECONDS", min=0.1, help="The limit for one config."),
]
Verbose = Annotated[bool, Option("--verbose", help="Print each compiler command, and all details.")]
Dialect = Annotated[str, Option("--mlir-dialect", metavar="NAME", help="Only linalg.")]
DefaultConfig = Annotated[
    bool, Option("--default-config", help="No effect: IREE's default is always included.")
]

Strategy = Annotated[str, Option("--strategy", metavar="NAME", help="default, random, exhaustive.")]
Seed = Annotated[int, Option("--seed", metavar="N", help="For the strategy's choices.")]
Dims = Annotated[
    list[str] | None,
    Option(
        "--dim", metavar="NAME=SIZE", help="A dynamic dimension's size, or LOW..HIGH; repeat it."
    ),
]

Cold = Annotated[
    bool, Option("--cold", help="Rotate operands past the last-level cache while timing.")
]
ColdOrWarm = Annotated[
    bool | None, Option("--cold/--warm", help="Take the results that were timed this way.")
]
RunTimeout = Annotated[
    float,
    Option("--run-timeout", metavar="SECONDS", min=0.1, help="The limit for one call of a kernel."),
]
Scheduler = Annotated[
    str | None, Option("--scheduler", metavar="ADDRESS", help="Work on this Dask cluster.")
]
Export = Annotated[
    Path | None, Option("--export", metavar="FILE", help="Write the winners as tuned JSON.")
]


def check_dialect(dialect: str) -> None:
    if dialect.lower() != "linalg":
        raise unknown("MLIR dialect", dialect, ["linalg"])


def truth(flag: str, text: str) -> bool:
    words = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
    if text.lower() not in words:
        raise unknown(f"{flag} value", text, ["true", "false"])
    return words[text.lower()]
