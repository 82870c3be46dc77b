"""What `compile` and `profile` share: opening a Manifest and compiling it."""

from collections.abc import Mapping

from ..backends.registry import check_same_target
from ..core.config import Dispatch
from ..core.errors import ProfilerError
from ..core.files import Workspace
from ..core.filters import Names
from ..manifest import Manifest
from ..steps.compile import compile_manifest
from ..toolchain.cache import Build
from ..toolchain.compiler import Compiler
from .console import counted, note, number, print_table, progress_bar
from .facility import Place


def open_manifest(place: Place, filters: tuple[Names, Names, Names]) -> Manifest:
    if place.generated_dir.is_file():
        raise ProfilerError(f"--generated-dir: {place.generated_dir} is a file. Name a folder.")
    manifest = Manifest.load(place.generated_dir)
    check_same_target(manifest.target, place.target_flags)
    return manifest.filter(*filters).with_defaults()


def compile_with_progress(
    manifest: Manifest, workspace: Workspace, compiler: Compiler
) -> tuple[dict[Dispatch, Build], str]:
    """Every dispatch's build, and a line that sums them up."""
    builds, cached = {}, 0
    with progress_bar() as bar:
        task = bar.add_task("Compiling", total=len(manifest))
        for compiled in compile_manifest(manifest, workspace, compiler):
            builds[compiled.dispatch] = compiled.build
            cached += compiled.was_cached and not compiled.build.failure
            bar.advance(task)
            if compiled.build.failure:
                note(f"failed: {compiled.dispatch.name}: {compiled.build.reason}")
    failed = sum(bool(build.failure) for build in builds.values())
    summary = (
        f"{counted(len(builds), 'dispatch')}: {len(builds) - cached - failed} compiled, "
        f"{cached} cached, {failed} failed."
    )
    return builds, summary


def print_kernel_tables(manifest: Manifest, builds: Mapping[Dispatch, Build]) -> None:
    """What each GPU kernel asks of the hardware. These are read from the code, not measured."""
    header = [
        "Config",
        "Threads",
        "Shared(B)",
        "Tensor cores",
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
                "yes" if facts["mma"] else "no",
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
