"""Reading an ONNX file, with its external data."""

from pathlib import Path

import onnx_ir as ir
from onnx import TensorProto, external_data_helper, load_model

from ....core.errors import ProfilerError, quoted
from ....core.files import describe_os_error


def load(path: Path) -> tuple[ir.Model, list[Path]]:
    """Return the model, with a name for every node, and the files that held its data."""
    proto = load_model(path, format="protobuf", load_external_data=False)
    if not proto.graph.output:
        raise ProfilerError("it holds no ONNX graph.")
    tensors = filter(
        external_data_helper.uses_external_data, external_data_helper._get_all_tensors(proto)
    )
    files = [_read_external(tensor, path.parent) for tensor in tensors]
    model = ir.serde.deserialize_model(proto)
    for place, node in (
        *enumerate(model.graph),
        *enumerate(model.graph.all_nodes(), len(model.graph)),
    ):
        node.name = node.name or f"{node.op_type}_{place}"
    return model, list(dict.fromkeys(files))


def _read_external(tensor: TensorProto, folder: Path) -> Path:
    """ONNX's own readers refuse links, of which Hugging Face's cache is made."""
    info = external_data_helper.ExternalDataInfo(tensor)
    location = Path(info.location)
    if location.is_absolute() or ".." in location.parts:
        raise ProfilerError(f"its external data {quoted(info.location)} is outside its folder.")
    try:
        with (folder / location).open("rb") as file:
            file.seek(info.offset or 0)
            tensor.raw_data = data = file.read(info.length or -1)
    except OSError as error:
        raise ProfilerError(f"cannot read its external data {describe_os_error(error)}") from None
    if len(data) < (info.length or 0):
        raise ProfilerError(f"its external data {folder / location} is cut short.")
    tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]
    return folder / location


def fed_inputs(graph: ir.Graph) -> list[ir.Value]:
    """Old files also list their weights as inputs, which a caller does not feed."""
    return [value for value in graph.inputs if value.const_value is None]


def expose_nodes(graph: ir.Graph) -> list[str]:
    """Make an output of each node's first result, if it is a tensor, and describe each node."""
    nodes = [
        node
        for node in graph
        if node.op_type != "Constant"
        and "Sequence" not in node.op_type.removesuffix("At")
        and node.outputs[0].name
    ]
    graph.outputs.clear()
    graph.outputs.extend(node.outputs[0] for node in nodes)
    return [f"{quoted(node.name)}, a {node.op_type}" for node in nodes]
