"""Operations from names, and from the files that IREE dumps for a model's executables."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..core.errors import ProfilerError, error_context
from ..operations.base import Operation
from ..toolchain.installation import require_bindings


def operations_in(words: Sequence[str]) -> list[Operation]:
    """Each word is a name, a dumped file, or a folder of those."""
    operations, files = [], list[Path]()
    for word in words:
        if os.path.isdir(word):
            files += sorted(Path(word).glob("*.mlir"))
        elif word.lower().endswith((".mlir", ".mlirbc")) or os.path.isfile(word):
            files.append(Path(word))
        else:
            operations.append(Operation.parse(word))
    for file in files:
        with error_context(file):
            operations += _dumped_operations(file)
    if words and not operations:
        raise ProfilerError(
            f"{', '.join(words[:3])}: no operation there has static sizes and a recipe. Give what "
            "--iree-hal-dump-executable-sources-to writes, or use tune-model."
        )
    return operations


def _dumped_operations(file: Path) -> list[Operation]:
    require_bindings()
    from ..models.graph.files import parse_file
    from ..models.graph.graph import Graph
    from ..models.matching.sites import find_sites
    from ..models.model import format_of
    from ..models.weights import Weights

    format_of(file)  # Refuses one that cannot be read.
    module, inner = parse_file(file), []

    def collect(op: Any) -> None:
        inner.extend([op.opview] if op.name == "builtin.module" else [])
        for view in (
            view for region in op.regions for block in region.blocks for view in block.operations
        ):
            if not view.operation.name.endswith(".func"):
                collect(view.operation)

    collect(module.operation)
    sites = (site for each in inner for site in find_sites(Graph(each, Weights(()))))
    return [site.match.operation for site in sites if site.match]
