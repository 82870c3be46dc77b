"""ONNX files."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
from iree.compiler import ir
from iree.compiler.extras import onnx_importer

from ...core.errors import ProfilerError
from ..signature import Input, Sizes, axis_name
from .mlir_module import inputs_of, save

# IREE lowers the ops of this opset and later ones.
_OLDEST_OPSET = 17
# Larger tensors are never shapes, so inference does without their data.
_LARGEST_SHAPE_BYTES = 1024


def import_onnx(path: Path, output: Path, sizes: Sizes) -> list[Input]:
    model = onnx.load_model(path, format="protobuf", load_external_data=False)
    graph = model.graph
    if not graph.output:
        raise ProfilerError("it holds no ONNX graph.")
    constants = {tensor.name for tensor in graph.initializer}
    values = [value for value in graph.input if value.name not in constants]
    _fix_shapes(graph, values, sizes)
    onnx.load_external_data_for_model(model, str(path.parent))
    names, weights = [value.name for value in values], _take_weights(graph)
    opset = next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), None)
    if opset and opset < _OLDEST_OPSET:
        with suppress(
            RuntimeError
        ):  # Some ops have no upgrade, and IREE may take them as they are.
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    model.graph.name = "main"
    info = onnx_importer.ModelInfo(model)
    for name, tensor in weights.items():
        info.main_graph.initializer_map[name] = tensor
        info.main_graph.input_map.pop(name, None)
    module = info.create_module(ir.Context())
    onnx_importer.NodeImporter.define_function(info.main_graph, module.operation).import_all()
    save(module, output)
    return inputs_of(module.body.operations[0], names)


def _fix_shapes(graph: Any, values: list[Any], sizes: Sizes) -> None:
    def shape(value: Any) -> tuple[int | str, ...]:
        return tuple(
            dim.dim_value if dim.dim_value > 0 else dim.dim_param or axis_name(value.name, axis)
            for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        )

    declared = [Input(value.name, shape(value), "") for value in values]
    fixed = sizes.fix(declared)
    if fixed == declared:
        return
    for value, each in zip(values, fixed, strict=True):
        for dim, size in zip(value.type.tensor_type.shape.dim, each.sizes, strict=True):
            dim.dim_value = size
    # What the exporter recorded may hold the sizes that it traced with.
    del graph.value_info[:]
    for value in graph.output:
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()


def _take_weights(graph: Any) -> dict[str, Any]:
    """Turn large initializers into inputs. ONNX's tools copy a model, and stop at 2 GB."""
    weights, declared = {}, {value.name for value in graph.input}
    for index in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[index]
        if len(tensor.raw_data) > _LARGEST_SHAPE_BYTES:
            weights[tensor.name] = graph.initializer.pop(index)
            if tensor.name not in declared:
                describe = onnx.helper.make_tensor_value_info
                graph.input.append(describe(tensor.name, tensor.data_type, tensor.dims))
    return weights
