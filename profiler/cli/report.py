from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from . import options as o

if TYPE_CHECKING:
    from ..core.files import Workspace
    from ..tuning.store import StoredSetting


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
    from ..core.errors import require_extra
    from ..core.files import Workspace, check_writable, write_atomically
    from ..core.filters import Filter
    from ..steps.export import choose_setting
    from ..tuning.store import Store
    from .console import counted, record

    require_extra("report", "jinja2", "plotly")
    from ..reports.html import render, report_data

    check_writable(output)
    workspace, selection = Workspace.under(generated_dir), Filter.parse(kinds, patterns, ignored)
    with Store(workspace.store, create=False) as store:
        flags = {"device": device, "cpu_arch": cpu_arch, "cuda_arch": cuda_arch, "threads": threads}
        settings = store.settings(with_workloads=True)
        setting = choose_setting(settings, flags, cold)
        known = store.operations(setting.key)
        operations = [each for each in known if selection.accepts_named(each, each.name)]
        if known and not operations:
            raise selection.nothing_matches([each.name for each in known])
        notes = [
            f"Not shown: results for {s.target}, {s.method}." for s in settings if s != setting
        ]
        problem = _measure_ceilings(workspace, setting, device) if operations else ""
        data = report_data(store, setting, operations, notes)
    if problem and len(data["ceilings"]) < 2:
        cure = "Run `report` once where these results were measured"
        data["notes"].append(f"The roofline has no ceilings. {cure}: {problem}")
    write_atomically(output, render(data))
    record(output=output, **data)
    print(f"Wrote {counted(len(data['trials']), 'trial')} for {setting.target} to {output}")


def _measure_ceilings(workspace: "Workspace", setting: "StoredSetting", device: str | None) -> str:
    """Into the store, so that a report made elsewhere has them too. Returns why not, if not."""
    from dataclasses import replace

    from ..core.errors import ProfilerError
    from ..steps.ceilings import measure_ceilings
    from ..toolchain.compiler import CompileOptions
    from ..tuning.facility import Facility, Visit
    from ..tuning.store import Run
    from .console import note

    try:
        facility = Facility(workspace, setting.target, CompileOptions(), device)
        if facility.runtime.device_name != setting.target.model:
            raise ProfilerError(f"this machine has {facility.runtime.device_name}.")
        note("Measuring this machine's peak and bandwidth")
        with facility.laboratory(Visit("report")) as laboratory:
            measure_ceilings(replace(laboratory, run=Run(laboratory.run.id, setting.key)))
    except ProfilerError as error:
        return str(error)
    return ""
