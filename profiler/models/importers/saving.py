"""Saving an imported module, with its large weights set aside as parameters."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from iree.compiler import ir

from ...core.arrays import Array
from ...emitters.builder import tensor_type
from ..graph.files import save_bytecode
from ..graph.ir import functions_of
from ..model import MAIN, Model
from ..signature import Input
from ..weights import IMPORTED, parameter_global, write_archive
from .index_guards import guard_indices
from .signatures import TORCH_TENSOR, inputs_of, result_elements
from .strided_inserts import separate_pads_from_strided_inserts

IMPORTED_FILE = "imported.mlirbc"


def with_elements(inputs: Sequence[Input], function: Any) -> list[Input]:
    """Give the inputs the element types of the imported function's arguments."""
    return [
        replace(each, element=own.element)
        for each, own in zip(inputs, inputs_of(function), strict=True)
    ]


def load_weight(module: Any, number: int, kind: Any) -> Any:
    """Load a numbered parameter as a torch tensor of this type, at the insertion point."""
    match = TORCH_TENSOR.fullmatch(str(kind))
    assert match
    element = re.sub("^[su]i", "i", match["element"])
    builtin = tensor_type(list(map(int, match["sizes"].split(","))), element)
    declared = ir.Module.parse(parameter_global(weight_key(number), IMPORTED, builtin))
    module.body.append(declared.body.operations[0])
    reference = {"global": ir.FlatSymbolRefAttr.get(weight_key(number))}
    loaded = ir.Operation.create("util.global.load", [ir.Type.parse(builtin)], [], reference)
    return ir.Operation.create("torch_c.from_builtin_tensor", [kind], [loaded.result]).result


def weight_key(number: int) -> str:
    return f"weight{number}"


def saved(
    module: Any,
    weights: Sequence[Array],
    folder: Path,
    inputs: Sequence[Input],
    node_types: Mapping[str, str],
) -> Model:
    """Save an imported module, and the weights that its `load_weight` ops refer to."""
    guard_indices(module, node_types)
    separate_pads_from_strided_inserts(module)
    save_bytecode(module, folder / IMPORTED_FILE)
    archive = folder / "imported.irpa"
    if weights:
        write_archive(archive, {weight_key(number): each for number, each in enumerate(weights)})
    inputs = with_elements(inputs, functions_of(module)[MAIN])
    parameters = ((IMPORTED, archive),) if weights else ()
    results = result_elements(module)
    return Model(
        "",
        folder / IMPORTED_FILE,
        inputs,
        parameters=parameters,
        node_types=node_types,
        results=results,
    )
