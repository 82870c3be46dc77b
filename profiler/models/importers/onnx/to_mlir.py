"""Handing a lowered model to IREE's importer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir
from iree.compiler import ir as mlir
from iree.compiler.extras import onnx_importer

from ....core.arrays import Array
from ...graph.ir import functions_of, users_of
from ...model import MAIN, Model
from ...signature import Input
from ..saving import load_weight, saved
from ..signatures import set_signature
from .files import fed_inputs
from .rules.integers import SIGNED_TWINS
from .torch_ops import write_torch_ops
from .writer import array_of


def saved_as_mlir(
    model: ir.Model, folder: Path, inputs: Sequence[Input], node_types: Mapping[str, str]
) -> Model:
    model.graph.name = MAIN
    given, returned = map(_unsigned_elements, (fed_inputs(model.graph), model.graph.outputs))
    _drop_signs(model)
    if model.opset_imports.get("", 0) in range(13, 18):  # The rules write bitwise ops of opset 18.
        model.opset_imports[""] = 18
    info = onnx_importer.ModelInfo(ir.to_proto(model))
    module = info.create_module(mlir.Context())
    onnx_importer.NodeImporter.define_function(info.main_graph, module.operation).import_all()
    weights = _load_weights(module, list(map(array_of, model.graph.inputs)))
    write_torch_ops(module)
    imported = saved(module, weights, folder, inputs, node_types)
    inputs = [replace(x, element=given.get(n, x.element)) for n, x in enumerate(imported.inputs)]
    results = [returned.get(n, each) for n, each in enumerate(imported.results[MAIN])]
    return replace(imported, inputs=inputs, results={MAIN: results})


def _unsigned_elements(values: Sequence[ir.Value]) -> dict[int, str]:
    dtypes = enumerate(value.dtype for value in values)
    return {place: f"ui{dtype.bitwidth}" for place, dtype in dtypes if dtype in SIGNED_TWINS}


def _drop_signs(model: ir.Model) -> None:
    """Give unsigned values the signed type of their width. No op that is left reads a sign."""
    for graph in model.graphs():
        results = (value for node in graph for value in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *results):
            if twin := SIGNED_TWINS.get(value.dtype):
                value.type = ir.TensorType(twin)
                if (array := array_of(value)) is not None:
                    value.const_value = ir.tensor(array.view(twin.numpy()))
        for node in graph:
            if node.op_type == "Cast":
                node.attributes.add(ir.AttrInt64("to", node.outputs[0].dtype))


def _load_weights(module: Any, arrays: Sequence[Array | None]) -> list[Array]:
    """Make parameters of the arguments that have an array, and return those that are used."""
    function, used = functions_of(module)[MAIN], list[Array]()
    block = function.regions[0].blocks[0]
    with module.context, mlir.Location.unknown(), mlir.InsertionPoint.at_block_begin(block):
        for place, array in reversed(list(enumerate(arrays))):
            if array is None:
                continue
            argument = block.arguments[place]
            if users_of(argument):
                argument.replace_all_uses_with(load_weight(module, len(used), argument.type))
                used.append(array)
            block.erase_argument(place)
        set_signature(function)
    return used
