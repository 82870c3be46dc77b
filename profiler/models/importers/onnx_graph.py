"""ONNX files."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import onnx
from iree.compiler import ir
from iree.compiler.extras import onnx_importer
from onnx import helper, numpy_helper

from ...core.arrays import Array
from ..graph.ir import functions_of, users_of
from ..model import MAIN, Model
from ..samples import Reference
from ..signature import Input, Sizes, axis_name
from ..weights import SMALLEST_SET_ASIDE
from .mlir_module import load_weight, saved
from .onnx_decompositions import decomposed, forget_sizes, forget_values
from .onnx_files import exposed, load, real_inputs
from .onnx_quantized import NIBBLES
from .onnx_reference import reference_of, run

# IREE lowers the ops of this opset and later ones.
_OLDEST_OPSET = 17


def import_model(
    path: Path, folder: Path, sizes: Sizes, function: str | None, exposes_nodes: bool
) -> Model:
    model, files = load(path)
    node_types = {node.name: node.op_type for node in model.graph.node}
    inputs = _fix_shapes(model.graph, sizes)
    if exposes_nodes:
        exposed(model)
    weights = _take_weights(model)
    opset = next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), None)
    if opset and opset < _OLDEST_OPSET:
        # Some ops have no upgrade, and IREE may take them as they are.
        with suppress(RuntimeError):
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    model = decomposed(model, weights)
    model.graph.name = MAIN
    info = onnx_importer.ModelInfo(model)
    module = info.create_module(ir.Context())
    onnx_importer.NodeImporter.define_function(info.main_graph, module.operation).import_all()
    arrays = _load_weights(module, [weights.get(name) for name in info.main_graph.input_map])
    return replace(saved(module, arrays, folder, inputs), node_types=node_types, files=tuple(files))


def reference(path: Path, calls: Sequence[Sequence[Array]]) -> Reference:
    return reference_of(path, calls)


def node_values(path: Path, arrays: Sequence[Array]) -> list[tuple[str, Array]]:
    model = load(path)[0]
    return list(zip(exposed(model).values(), run(model, [arrays])[1][0], strict=True))


def _fix_shapes(graph: Any, sizes: Sizes) -> list[Input]:
    def shape(value: Any) -> list[int | str]:
        return [
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else dim.dim_param or axis_name(value.name, axis)
            for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        ]

    values = real_inputs(graph)
    declared = [Input.declared(value.name, shape(value)) for value in values]
    fixed = sizes.fix(declared)
    if fixed == declared:
        return fixed
    for value, each in zip(values, fixed, strict=True):
        for dim, size, name in zip(
            value.type.tensor_type.shape.dim, each.shape, each.dims, strict=True
        ):
            setattr(dim, *(("dim_value", size) if isinstance(size, int) else ("dim_param", name)))
    # What the exporter recorded may hold the sizes that it traced with. Ranks still hold, and
    # cannot be inferred past an op of another domain.
    foreign = {name for node in graph.node if node.domain for name in node.output}
    forget_values(graph, lambda value: value.name not in foreign)
    forget_sizes(graph)
    return fixed


def _take_weights(model: Any) -> dict[str, Array]:
    """Turn large initializers into inputs. ONNX's tools copy a model, and stop at 2 GB."""
    graph, weights = model.graph, dict[str, Array]()
    inputs, nibbles = real_inputs(graph), dict[str, int]()
    del graph.input[:]
    graph.input.extend(inputs)
    for index in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[index]
        if tensor.data_type in NIBBLES:
            nibbles[tensor.name] = tensor.data_type
            held = helper.tensor_dtype_to_np_dtype(NIBBLES[tensor.data_type])
            array = numpy_helper.to_array(tensor).astype(held)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if prod(tensor.dims) * dtype.itemsize >= SMALLEST_SET_ASIDE and dtype.kind not in "bO":
            weights[tensor.name] = numpy_helper.to_array(tensor)
            graph.input.append(
                helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )
            del graph.initializer[index]
    forget_values(graph, lambda value: value.name in weights or value.name in nibbles)
    for node in graph.node:
        # Its zero point's type told it where to saturate.
        if node.op_type == "QuantizeLinear" and node.input[-1] in nibbles:
            attributes = [each for each in node.attribute if each.name != "output_dtype"]
            del node.attribute[:]
            node.attribute.extend(attributes)
            node.attribute.append(helper.make_attribute("output_dtype", nibbles[node.input[-1]]))
    return weights


def _load_weights(module: Any, arrays: Sequence[Array | None]) -> list[Array]:
    """Make parameters of the arguments that have an array. Returns those that are used."""
    function, used = functions_of(module)[MAIN], list[Array]()
    block = function.regions[0].blocks[0]
    with module.context, ir.Location.unknown(), ir.InsertionPoint.at_block_begin(block):
        for place, array in reversed(list(enumerate(arrays))):
            if array is None:
                continue
            argument = block.arguments[place]
            if users_of(argument):
                argument.replace_all_uses_with(load_weight(module, len(used), argument.type))
                used.append(array)
            block.erase_argument(place)
        results = function.attributes["function_type"].value.results
        kind = ir.FunctionType.get([argument.type for argument in block.arguments], results)
        function.attributes["function_type"] = ir.TypeAttr.get(kind)
    return used
