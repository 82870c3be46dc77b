from pathlib import Path
from typing import Annotated

from typer import Option

from . import options as o


def report(
    output: Annotated[
        Path, Option("-o", "--output", metavar="FILE", help="One file, which opens offline.")
    ] = Path("report.html"),
    kinds: o.Kinds = None,
    patterns: o.Patterns = None,
    ignored: o.Ignored = None,
    device: o.Device = None,
    cpu_arch: o.CpuArch = None,
    cuda_arch: o.CudaArch = None,
    threads: o.Threads = None,
    cold: o.ColdOrWarm = None,
    generated_dir: o.GeneratedDir = Path(),
) -> None:
    """Write an HTML report of the store, for the target that was measured last or the one named.

    Example: dispatch-profiler report --output=report.html
    """
    from ..core.errors import counted
    from ..core.files import Workspace
    from ..executors.options import ExecutorOptions
    from ..generators.filters import Filter
    from ..workflows.report import write_report
    from .console import note, record

    flags = {"device": device, "cpu_arch": cpu_arch, "cuda_arch": cuda_arch, "threads": threads}
    options = ExecutorOptions(Workspace.under(generated_dir), flags, tell=note)
    data = write_report(output, options, Filter.parse(kinds, patterns, ignored), cold)
    record(output=output, **data)
    print(f"Wrote {counted(len(data['trials']), 'trial')} for {data['target']} to {output}")
