"""Reading an ONNX file, with its external data."""

from collections.abc import Sequence
from math import prod
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx import TensorProto, external_data_helper, load_model

from ....core.arrays import Array
from ....core.errors import ProfilerError, quoted
from ....core.files import describe_os_error

# A mapping holds a descriptor, and a model may have thousands of small files.
_FEWEST_MAPPED = 1 << 20
_PLAIN_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.UINT8, TensorProto.INT8)


def load(path: Path) -> tuple[ir.Model, list[Path]]:
    """Return the model, with a name for every node, and the files that held its data."""
    proto = load_model(path, format="protobuf", load_external_data=False)
    if not proto.graph.output:
        raise ProfilerError("it holds no ONNX graph.")
    tensors = filter(
        external_data_helper.uses_external_data, external_data_helper._get_all_tensors(proto)
    )
    mapped, files = dict[str, Array](), dict[Path, Array]()
    large = {each.name for each in proto.graph.initializer if _is_worth_mapping(each)}
    for tensor in list(tensors):
        data = _external_bytes(tensor, path.parent, files)
        if tensor.name in large:
            dtype = ir.DataType(tensor.data_type).numpy()
            mapped[tensor.name] = (
                data[: prod(tensor.dims) * dtype.itemsize].view(dtype).reshape(tensor.dims)
            )
        else:
            tensor.raw_data, tensor.data_location = data.tobytes(), TensorProto.DEFAULT
            del tensor.external_data[:]
    model = ir.serde.deserialize_model(proto)
    for name, array in mapped.items():
        model.graph.initializers[name].const_value = ir.Tensor(array, name=name)
    for place, node in (
        *enumerate(model.graph),
        *enumerate(model.graph.all_nodes(), len(model.graph)),
    ):
        node.name = node.name or f"{node.op_type}_{place}"
    return model, list(files)


def _is_worth_mapping(tensor: TensorProto) -> bool:
    return prod(tensor.dims) >= _FEWEST_MAPPED and tensor.data_type in _PLAIN_TYPES


def _external_bytes(tensor: TensorProto, folder: Path, files: dict[Path, Array]) -> Array:
    """Map each file once. ONNX's own readers refuse links, which make up Hugging Face's cache."""
    info = external_data_helper.ExternalDataInfo(tensor)
    location = Path(info.location)
    if location.is_absolute() or ".." in location.parts:
        raise ProfilerError(f"its external data {quoted(info.location)} is outside its folder.")
    try:
        if (path := folder / location) not in files:
            is_large = path.stat().st_size >= _FEWEST_MAPPED
            files[path] = (
                np.asarray(np.memmap(path, mode="r")) if is_large else np.fromfile(path, np.uint8)
            )
    except OSError as error:
        raise ProfilerError(f"cannot read its external data {describe_os_error(error)}") from None
    data = files[path][info.offset or 0 :][: info.length or None]
    if len(data) < (info.length or 0):
        raise ProfilerError(f"its external data {folder / location} is cut short.")
    return data


def fed_inputs(graph: ir.Graph) -> list[ir.Value]:
    """Old files also list their weights as inputs, which a caller does not feed."""
    return [value for value in graph.inputs if value.const_value is None]


def show_values(graph: ir.Graph, names: Sequence[str]) -> None:
    """Make these values the graph's outputs. Each gets a copy, since a name may come twice."""
    values = ir.convenience.create_value_mapping(graph)
    graph.outputs.clear()
    for place, name in enumerate(names):
        graph.append(copy := ir.node("Identity", [values[name]], name=f"shown/{place}"))
        result = copy.outputs[0]
        result.name, result.type = copy.name, values[name].type
        graph.outputs.append(result)
