"""Writing the output folder of `tune-model`."""

import json
import re
from dataclasses import asdict
from itertools import chain
from pathlib import Path

from ...results.store import Setting
from ...results.tuned_json import described_target, tuned_json
from ...runtime.description import (
    FORMAT_VERSION,
    MODULE_FILE,
    DescribedFile,
    DescribedTarget,
    ModelDescription,
)
from ...runtime.files import digest_of, mapped
from ...runtime.folder import CONFIGS_FILE, DESCRIPTION_FILE
from ...runtime.replacing import replace_files
from ..model import MAIN, Model
from ..rewriting.builds import MLIR_FILE, WEIGHTS_FILE, flag_file
from ..signature import ranges_of
from ..weights import PREPARED_SCOPE
from .description import described_inputs
from .tuned import TunedModel

FLAGS_FILE = "tuned_model.flags"
OUTPUT_FILES = (MODULE_FILE, MLIR_FILE, FLAGS_FILE, CONFIGS_FILE, DESCRIPTION_FILE, WEIGHTS_FILE)
_MUTABLE_GLOBAL = re.compile(rb"global (?:\w+ )?mutable ")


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
    sources = {MODULE_FILE: tuned.kernel.module}
    for (_, name), (_, path) in zip(files, tuned.program.parameters, strict=True):
        sources[name] = path
    description = ModelDescription(
        format_version=FORMAT_VERSION,
        target=DescribedTarget(tuned.result.target.backend),
        functions={
            name: None if own is None else described_inputs(own) for name, own in functions.items()
        },
        ranges={
            name: (v.low, v.high) for name, v in ranges_of(chain(*model.entries.values())).items()
        },
        results=dict(model.results),
        parameters=files,
        dispatches=dict(tuned.dispatches),
        has_state=bool(_MUTABLE_GLOBAL.search(mapped(tuned.program.file))),
        files={
            name: DescribedFile(path.stat().st_size, digest_of(path))
            for name, path in sources.items()
        },
    )
    # The file has all of the target, of which the runtime reads only a part.
    document = asdict(description) | {"target": described_target(tuned.result.target).model_dump()}
    contents: dict[str, Path | str] = {
        MODULE_FILE: tuned.kernel.module,
        MLIR_FILE: tuned.program.file,
        FLAGS_FILE: flag_file(tuned.program.flags),
        CONFIGS_FILE: tuned_json(setting, tuned.entries),
        DESCRIPTION_FILE: json.dumps(document, indent=2, ensure_ascii=False) + "\n",
    }
    if prepared := dict(tuned.program.parameters).get(PREPARED_SCOPE):
        contents = {WEIGHTS_FILE: prepared, **contents}
    replace_files(folder, contents)
