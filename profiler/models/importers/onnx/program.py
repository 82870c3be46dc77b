"""From an ONNX file to MLIR."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from iree.compiler import ir as mlir
from iree.compiler.extras import onnx_importer
from onnx_ir.passes import common as passes

from ....core.arrays import Array
from ...graph.ir import functions_of, users_of
from ...model import MAIN, Model, chosen_outputs
from ...signature import Input, Sizes, axis_name
from ..mlir_module import load_weight, saved
from .files import expose_nodes, fed_inputs, load
from .inference import forget_sizes
from .lowering import is_weight, lower
from .reference import node_values, nudged_outputs, reference
from .rules.quantizing import NIBBLES
from .writer import array_of

__all__ = ["import_model", "node_values", "nudged_outputs", "reference"]

# IREE lowers the ops of this opset and later ones.
_OLDEST_OPSET = 17


def import_model(
    path: Path,
    folder: Path,
    sizes: Sizes,
    function: str | None,
    exposes_nodes: bool,
    wanted: Sequence[str],
) -> Model:
    model, files = load(path)
    inputs = _fix_shapes(model.graph, sizes)
    if exposes_nodes:
        expose_nodes(model.graph)
    results = list(model.graph.outputs)
    outputs = chosen_outputs([each.name or "" for each in results], wanted)
    model.graph.outputs.clear()
    model.graph.outputs.extend(results[place] for place in outputs.values())
    for step in (passes.RemoveInitializersFromInputsPass(), passes.InlinePass()):
        step(model)
    node_types = {node.name or "": node.op_type for node in model.graph.all_nodes()}
    _widen_nibbles(model)
    _set_weights_aside(model)
    model = _upgraded(model)
    lower(model)
    model.graph.name = MAIN
    info = onnx_importer.ModelInfo(ir.to_proto(model))
    module = info.create_module(mlir.Context())
    onnx_importer.NodeImporter.define_function(info.main_graph, module.operation).import_all()
    weights = _load_weights(module, list(map(array_of, model.graph.inputs)))
    return replace(
        saved(module, weights, folder, inputs, node_types), files=tuple(files), outputs=outputs
    )


def _fix_shapes(graph: ir.Graph, sizes: Sizes) -> list[Input]:
    def declared_input(value: ir.Value) -> Input:
        shape = [
            size if isinstance(size, int) and size >= 0 else getattr(size, "value", None)
            for size in value.shape or ()
        ]
        name = value.name or ""
        return Input.declared(
            name, [axis_name(name, axis) if s is None else s for axis, s in enumerate(shape)]
        )

    declared = list(map(declared_input, fed_inputs(graph)))
    fixed = sizes.fix(declared)
    if fixed != declared:
        for value, each in zip(fed_inputs(graph), fixed, strict=True):
            dims = zip(each.shape, each.dims, strict=True)
            value.shape = ir.Shape([size if isinstance(size, int) else name for size, name in dims])
        forget_sizes(graph)  # The exporter may have recorded the sizes that it traced with.
    return fixed


def _widen_nibbles(model: ir.Model) -> None:
    """Stores 4-bit constants in bytes."""
    for value in (each for graph in model.graphs() for each in graph.initializers.values()):
        if value.const_value is None or (dtype := value.const_value.dtype) not in NIBBLES:
            continue
        for user in value.consumers():
            if user.op_type == "QuantizeLinear":  # Its zero point's type says where to saturate.
                user.attributes.add(ir.AttrInt64("output_dtype", dtype))
        value.dtype = NIBBLES[dtype]
        value.const_value = ir.tensor(value.const_value.numpy().astype(NIBBLES[dtype].numpy()))


def _set_weights_aside(model: ir.Model) -> None:
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    for name, value in list(model.graph.initializers.items()):
        if value.const_value is not None and is_weight(value.const_value):
            model.graph.inputs.append(model.graph.initializers.pop(name))


def _upgraded(model: ir.Model) -> ir.Model:
    if model.opset_imports.get("", _OLDEST_OPSET) < _OLDEST_OPSET:
        with suppress(RuntimeError):  # Some ops have no upgrade, and may be taken as they are.
            proto = onnx.version_converter.convert_version(ir.to_proto(model), _OLDEST_OPSET)
            upgraded = ir.serde.deserialize_model(proto)
            for old, new in zip(model.graph.inputs, upgraded.graph.inputs, strict=False):
                new.const_value = old.const_value
            return upgraded
    return model


def _load_weights(module: Any, arrays: Sequence[Array | None]) -> list[Array]:
    """Makes parameters of the arguments that have an array, and returns those that are used."""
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
        results = function.attributes["function_type"].value.results
        kind = mlir.FunctionType.get([argument.type for argument in block.arguments], results)
        function.attributes["function_type"] = mlir.TypeAttr.get(kind)
    return used
