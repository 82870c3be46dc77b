"""A finished build of a model, and the folder that it is written to."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from math import nan
from pathlib import Path

from ..core.errors import ProfilerError
from ..core.files import write_atomically
from ..core.program import Program
from ..measure.kernel import Kernel
from ..results.store import Setting
from ..results.tuned_json import Entry, TunedEntry, described_target, tuned_json
from ..toolchain.cache import Build
from ..toolchain.compiler import Compiler
from .builds import MLIR_FILE, OPERATION_MARK, WEIGHTS_FILE, ModelBuilds, Placed, flag_file
from .contest import DEFAULT, TUNED
from .description import (
    DESCRIPTION_FILE,
    FORMAT_VERSION,
    MODULE_FILE,
    DescribedDispatch,
    ModelDescription,
    described_inputs,
    described_sizes,
)
from .matching.sites import find_sites
from .model import MAIN, Model, refusal
from .plan import NO_RECIPE, Configs, best_plan
from .result import ModelResult
from .signature import ranges_of
from .weights import PREPARED_SCOPE

FLAGS_FILE, CONFIGS_FILE = "tuned_model.flags", "tuned.json"
OUTPUT_FILES = (MODULE_FILE, MLIR_FILE, FLAGS_FILE, CONFIGS_FILE, DESCRIPTION_FILE, WEIGHTS_FILE)
_MOST_NODES = 12


@dataclass(frozen=True)
class TunedModel:
    result: ModelResult
    kernel: Kernel
    program: Program
    dispatches: Mapping[str, DescribedDispatch]
    entries: Sequence[TunedEntry] = ()


def described_dispatches(
    model: Model, build: Build, placed: Sequence[Placed]
) -> dict[str, DescribedDispatch]:
    """By the labels of our pieces, or the marks in the locations of IREE's own dispatches."""
    ranges, by_label = ranges_of(chain(*model.entries.values())), defaultdict(list)
    for each in placed:
        by_label[each.piece.function if each.piece else OPERATION_MARK + each.op.name].append(each)
    found = {}
    for name, labels in build.dispatches.items():
        own = next((by_label[label] for label in labels if label in by_label), [])
        nodes = [n for n in chain(*(each.nodes for each in own), labels) if n in model.node_types]
        found[name] = described = DescribedDispatch(nodes=list(dict.fromkeys(nodes))[:_MOST_NODES])
        if own and (operation := own[0].operation):
            config = own[0].op.config
            described.operation, described.sizes = (
                operation.name,
                described_sizes(operation, ranges),
            )
            described.config = config.to_dict() if config and own[0].piece else None
    return found


def write_folder(folder: Path, tuned: TunedModel, model: Model, setting: Setting) -> None:
    assert tuned.program.file
    functions = {
        MAIN: model.inputs,
        **({model.alias: model.inputs} if model.alias else {}),
        **model.others,
    }
    files = [
        (scope, WEIGHTS_FILE if scope == PREPARED_SCOPE else str(path.absolute()))
        for scope, path in tuned.program.parameters
    ]
    description = ModelDescription(
        format_version=FORMAT_VERSION,
        target=described_target(tuned.result.target),
        functions={
            name: None if own is None else described_inputs(own) for name, own in functions.items()
        },
        ranges={
            name: (v.low, v.high) for name, v in ranges_of(chain(*model.entries.values())).items()
        },
        results=dict(model.results),
        parameters=files,
        dispatches=dict(tuned.dispatches),
    )
    contents: dict[str, Path | str] = {
        MODULE_FILE: tuned.kernel.module,
        MLIR_FILE: tuned.program.file,
        FLAGS_FILE: flag_file(tuned.program.flags),
        CONFIGS_FILE: tuned_json(setting, tuned.entries),
        DESCRIPTION_FILE: description.model_dump_json(indent=2) + "\n",
    }
    if prepared := dict(tuned.program.parameters).get(PREPARED_SCOPE):
        contents = {WEIGHTS_FILE: prepared, **contents}
    for name, content in contents.items():
        write_atomically(folder / name, content)


def untimed_build(builds: ModelBuilds, compiler: Compiler, entries: Sequence[Entry]) -> TunedModel:
    """With the stored winners, and else the cost model's configs. Nothing is run."""
    graph, configs = builds.graph(), Configs(builds.target, entries, guesses=True)
    plan = best_plan(find_sites(graph, configs.rating), configs, NO_RECIPE)
    rewritten = builds.rewritten(graph, plan, is_final=True)
    (build,) = compiler.build([program := rewritten.program])
    if build.failure:
        raise ProfilerError(f"{builds.model.name}: {refusal(builds.model, build.reason)}")
    note = "nothing was run, so the build is neither verified nor timed"
    ops = tuple(rewritten.outcomes(build.missing))
    result = ModelResult(
        builds.target, TUNED, nan, DEFAULT, None, None, ops, {}, program.flags, 0, 0, notes=(note,)
    )
    kernel = Kernel(compiler.cache.path(build), MAIN, parameters=program.parameters)
    return TunedModel(
        result, kernel, program, described_dispatches(builds.model, build, rewritten.placed)
    )
