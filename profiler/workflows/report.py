"""The store as one HTML file."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.errors import ProfilerError, require_extra
from ..core.files import check_writable, write_atomically
from ..executors.local import RunOptions
from ..executors.options import ExecutorOptions
from ..generators.filters import Filter
from ..results.store import Run, Store, StoredSetting
from .ceilings import measure_ceilings
from .export import choose_setting


def write_report(
    output: Path,
    options: ExecutorOptions,
    selection: Filter,
    cold: bool | None,
) -> dict[str, Any]:
    """Write the report, and return its data."""
    require_extra("report", "jinja2", "plotly")
    from ..results.html import render, report_data

    check_writable(output, options.workspace.kept_files())
    with Store(options.workspace.store, create=False) as store:
        settings = store.settings(with_workloads=True)
        # A run of `bench` leaves a setting that has no trials, which only a flag should choose.
        settings.sort(key=lambda each: not store.operations(each.key))
        setting = choose_setting(settings, options.target_flags, cold)
        known = store.operations(setting.key)
        operations = [each for each in known if selection.accepts_named(each, each.name)]
        if known and not operations:
            raise selection.nothing_matches([each.name for each in known])
        notes = [
            f"Not shown: results for {s.target}, {s.method}." for s in settings if s != setting
        ]
        problem = _measure_ceilings(options, setting) if operations else ""
        data = report_data(store, setting, operations, notes)
    if problem and len(data["ceilings"]) < 2:
        cure = "Run `report` once where these results were measured"
        data["notes"].append(f"The roofline has no ceilings. {cure}: {problem}")
    write_atomically(output, render(data))
    return data


def _measure_ceilings(options: ExecutorOptions, setting: StoredSetting) -> str:
    """Measure the ceilings into the store, so that a report made elsewhere has them too. Return the
    reason if that fails."""
    try:
        executor = options.open(setting.target)
        if executor.runtime.device_name != setting.target.model:
            raise ProfilerError(f"this machine has {executor.runtime.device_name}.")
        options.tell("Measuring this machine's peak and bandwidth")
        with executor.session(RunOptions("report")) as session:
            measure_ceilings(replace(session, run=Run(session.run.id, setting.key)))
    except ProfilerError as error:
        return str(error)
    return ""
