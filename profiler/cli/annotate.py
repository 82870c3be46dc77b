from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..core.files import as_argument
from . import options as o
from .model_flags import COMPILER_FLAGS, ExternalWeights, ModelFlags, exactly


def annotate(
    model_flags: ModelFlags,
    words: Annotated[
        list[str],
        Argument(
            metavar=f"MODEL CONFIGS {COMPILER_FLAGS}",
            help="A model, and tuned JSON or SHARK Studio's options.",
        ),
    ],
    search_op: Annotated[
        str, Option(metavar="NAME", help="The ops to annotate: matmul, bmm, conv or all.")
    ] = "all",
    output: Annotated[
        Path, Option("-o", "--output", metavar="FILE", help="Its flags go beside it, in .flags.")
    ] = Path("tuned_model.mlir"),
    external_weights: ExternalWeights = False,
    device: o.Device = None,
    cpu_arch: o.CpuArch = None,
    cuda_arch: o.CudaArch = None,
    threads: o.Threads = None,
    bin_dir: o.BinDir = None,
    verbose: o.Verbose = False,
) -> None:
    """Apply tuned configs to a model, with no measuring.

    Example: dispatch-profiler annotate model.mlir tuned.json --search-op=all -o tuned_model.mlir
    """
    import shlex

    from ..toolchain.compiler import CompileOptions
    from ..toolchain.installation import require_bindings

    require_bindings()
    from ..core.json_text import read_json
    from ..models.planning.config_files import parse_configs, parse_search_op
    from ..workflows.annotate import annotate_job, flags_beside
    from .console import note, record
    from .model_ops import print_ops

    flags = {"device": device, "cpu_arch": cpu_arch, "cuda_arch": cuda_arch, "threads": threads}
    request, second = exactly(
        2, model_flags.request(words, external_weights=external_weights), "MODEL and CONFIGS"
    )
    configs = parse_configs(str(second.source), read_json(second.source), flags)
    options = CompileOptions(bin_dir=bin_dir, on_command=note if verbose else None)
    annotation = annotate_job(request, configs, output, parse_search_op(search_op), options)
    record(output=output, compile_flags=annotation.compile_flags, notes=annotation.notes)
    record(ops=[op.to_dict() for op in annotation.ops])
    print_ops(annotation.ops)
    for remark in annotation.notes:
        print(f"Note: {remark}.")
    command = ["iree-compile", as_argument(output), f"@{flags_beside(output)}", "-o", "model.vmfb"]
    print(f"Build it with: {shlex.join(command)}")
