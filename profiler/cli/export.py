from pathlib import Path
from typing import Annotated

from typer import Option

from . import options as o

_FORMATS = ("json", "spec", "options")


def export(
    output: Annotated[
        Path | None,
        Option("-o", "--output", "--export", metavar="FILE", help="By default, stdout."),
    ] = None,
    form: Annotated[
        str,
        Option("--format", metavar="NAME", help="json, spec (a tuning spec) or options (SHARK's)."),
    ] = "json",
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
    """Write the store's winners, for the target that was measured last or the one named.

    Example: dispatch-profiler export -o tuned.json
    """
    import json

    from ..core.errors import counted, unknown
    from ..core.files import Workspace, check_writable, write_atomically
    from ..generators.filters import Filter
    from ..results.store import Store
    from ..results.tuned_json import tuned_json
    from ..workflows.export import choose_setting, selected_records, stored_entries
    from ..workflows.partial_exports import as_options, as_spec
    from .console import note, record

    if (form := form.lower()) not in _FORMATS:
        raise unknown("format", form, _FORMATS)
    selection, workspace = Filter.parse(kinds, patterns, ignored), Workspace.under(generated_dir)
    if output:
        check_writable(output, workspace.kept_files())
    with Store(workspace.store, create=False) as store:
        flags = {"device": device, "cpu_arch": cpu_arch, "cuda_arch": cuda_arch, "threads": threads}
        setting = choose_setting(store.settings(), flags, cold)
        if form == "json":
            entries = stored_entries(store, setting, selection)
            text = tuned_json(setting, entries)
            notes = [f"Exported {counted(len(entries), 'operation')} for {setting.target}."]
        else:
            write = as_spec if form == "spec" else as_options
            text, notes = write(selected_records(store, setting, selection))
    record(**({"spec": text, "notes": notes} if form == "spec" else json.loads(text)))
    if output:
        write_atomically(output, text)
    else:
        print(text, end="")
    note("\n".join(notes))
