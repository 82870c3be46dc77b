"""How `compile` and `profile` show compiling."""

from collections.abc import Iterable, Mapping

from ..core.errors import counted
from ..manifest import Manifest
from ..recipes.config import Dispatch
from ..workflows.compile import CompileResult
from .console import note, number, print_table, progress_bar


def with_progress(
    results: Iterable[CompileResult], total: int
) -> tuple[dict[Dispatch, CompileResult], str]:
    """Show progress while compiling, and return every dispatch's result and a summary line."""
    builds = {}
    with progress_bar() as bar:
        for result in bar.track(results, total, description="Compiling"):
            builds[result.dispatch] = result
            if result.failed:
                note(f"failed: {result.dispatch.name}: {result.reason}")
    failed = sum(each.failed for each in builds.values())
    cached = sum(each.was_cached and not each.failed for each in builds.values())
    summary = (
        f"{counted(len(builds), 'dispatch')}: {len(builds) - cached - failed} compiled, "
        f"{cached} cached, {failed} failed."
    )
    return builds, summary


def print_kernel_tables(manifest: Manifest, builds: Mapping[Dispatch, CompileResult]) -> None:
    """Print the resources that each GPU kernel uses, as read from its code."""
    header = [
        "Config",
        "Threads",
        "Shared(B)",
        "Stages",
        "Instruction",
        "Registers",
        "Spills(B)",
        "Occupancy",
    ]
    known = [build.facts for build in builds.values() if build.facts]
    for operation, dispatches in manifest.by_operation().items() if known else ():
        rows = [
            [
                dispatch.config.name,
                *(number(facts[name], "d") for name in ("threads", "shared_bytes")),
                str(dispatch.config["stages"] or "-"),
                "wgmma" if facts.get("wgmma") else "mma.sync" if facts["mma"] else "fma",
                *(number(facts.get(name), "d") for name in ("registers", "spill_bytes")),
                number(facts.get("occupancy"), "d", "%"),
            ]
            for dispatch in dispatches
            if (facts := builds[dispatch].facts)
        ]
        print(operation.name)
        print_table(header, rows)
        print()
    if any("registers" not in facts for facts in known):
        note(
            "Registers, spills and occupancy need a ptxas that knows the architecture: "
            "pip install nvidia-cuda-nvcc, then compile with --force-compile."
        )
