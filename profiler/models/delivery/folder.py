"""Writing the output folder of `tune-model`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path

from ...results.store import Setting
from ...results.tuned_json import described_target, tuned_json
from ...runtime.description import (
    FORMAT_VERSION,
    DescribedFile,
    DescribedTarget,
    ModelDescription,
)
from ...runtime.files import digest_of
from ...runtime.folder import BUILD_FILES, DESCRIPTION_FILE, WEIGHTS_FILE, build_files
from ...runtime.replacing import replace_files
from ..graph.files import parse_file
from ..model import MAIN, Model
from ..rewriting.packaging import flag_file
from ..signature import ends_of, sums_of
from ..weights import PREPARED_SCOPE, read_archive, write_archive
from .interface import described_inputs, described_outputs, has_state, read_only_inputs
from .tuned import TunedModel

OUTPUT_FILES = (*BUILD_FILES, DESCRIPTION_FILE, WEIGHTS_FILE)


def write_folder(
    folder: Path,
    model: Model,
    builds: Sequence[tuple[TunedModel, Setting]],
    origin: Mapping[str, object],
) -> None:
    """Write a model's builds, which are for different targets. The first has the plain names."""
    contents: dict[str, Path | str] = {}
    described, loaded, prepared = [], dict[str, Path](), []
    for place, (tuned, setting) in enumerate(builds):
        program = tuned.program
        assert program.file
        module, mlir, flags, configs = build_files(tuned.result.target.arch if place else "")
        contents[module] = loaded[module] = tuned.kernel.module
        contents[mlir], contents[flags] = program.file, flag_file(program.flags)
        precision = tuned.precision.to_json() if tuned.precision else None
        contents[configs] = tuned_json(
            setting, tuned.entries, precision, tuned.plan.read_otherwise, tuned.plan.stock_mode
        )
        loaded |= {_parameter_name(scope, path): path for scope, path in program.parameters}
        prepared += [path for scope, path in program.parameters if scope == PREPARED_SCOPE]
        described.append(_described_build(tuned, module))
    if prepared:
        contents[WEIGHTS_FILE] = loaded[WEIGHTS_FILE] = _merged(prepared)
    document = asdict(_description(model, builds[0][0], loaded))
    document |= described[0] | {"other_builds": described[1:], **origin}
    contents[DESCRIPTION_FILE] = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
    replace_files(folder, contents)


def _parameter_name(scope: str, path: Path) -> str:
    return WEIGHTS_FILE if scope == PREPARED_SCOPE else str(path.absolute())


def _described_build(tuned: TunedModel, module: str) -> dict[str, object]:
    """The file has all of the target, and the checks, which the runtime does not read."""
    program, checks = tuned.program, tuned.result.checks
    assert program.file
    return {
        "target": described_target(tuned.result.target).model_dump(),
        "module": module,
        "parameters": [(each[0], _parameter_name(*each)) for each in program.parameters],
        "read_only_inputs": read_only_inputs(parse_file(program.file)),
        "dispatches": {name: asdict(each) for name, each in tuned.dispatches.items()},
        "checked": checks and asdict(checks),
    }


def _merged(archives: Sequence[Path]) -> Path:
    if len(archives) == 1:
        return archives[0]
    merged = archives[0].with_name("merged.irpa")
    write_archive(merged, dict(chain(*(read_archive(each).items() for each in archives))))
    return merged


def _description(model: Model, tuned: TunedModel, loaded: dict[str, Path]) -> ModelDescription:
    """Describe what all of a model's builds have in common."""
    assert tuned.program.file
    module = parse_file(tuned.program.file)
    functions = {**dict.fromkeys((MAIN, model.alias or MAIN), model.inputs), **model.others}
    return ModelDescription(
        format_version=FORMAT_VERSION,
        target=DescribedTarget(tuned.result.target.backend),
        functions={
            name: None if own is None else described_inputs(own) for name, own in functions.items()
        },
        ranges=ends_of(chain(*model.entries.values())),
        sums=sums_of(model.inputs),
        state=dict(model.state),
        results=dict(model.results),
        outputs=described_outputs(module, model),
        has_state=has_state(module),
        files={
            name: DescribedFile(path.stat().st_size, digest_of(path))
            for name, path in loaded.items()
        },
    )
