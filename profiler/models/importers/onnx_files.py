"""Reading an ONNX file, with its external data."""

from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto

from ...core.errors import ProfilerError, quoted
from ...core.files import describe_os_error


def load(path: Path) -> tuple[Any, list[Path]]:
    """The model, with a name for every node, and the files that held its data."""
    model = onnx.load_model(path, format="protobuf", load_external_data=False)
    if not model.graph.output:
        raise ProfilerError("it holds no ONNX graph.")
    for place, node in enumerate(model.graph.node):
        node.name = node.name or f"{node.op_type}_{place}"
    tensors = onnx.external_data_helper._get_all_tensors(model)
    files = [
        _read_external(t, path.parent) for t in tensors if t.data_location == TensorProto.EXTERNAL
    ]
    return model, list(dict.fromkeys(files))


def _read_external(tensor: Any, folder: Path) -> Path:
    """ONNX's own reader refuses links, of which Hugging Face's cache is made."""
    info = onnx.external_data_helper.ExternalDataInfo(tensor)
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


def real_inputs(graph: Any) -> list[Any]:
    constants = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in constants]


def exposed(model: Any) -> dict[str, str]:
    """Make each node's first result an output, where it is a tensor that IREE can return.
    Returns what to call each."""
    graph, names = model.graph, {}
    del graph.output[:]
    for node in graph.node:
        if (
            node.op_type != "Constant"
            and "Sequence" not in node.op_type.removesuffix("At")
            and node.output[0]
        ):
            graph.output.add(name=node.output[0])
            names[node.output[0]] = f"{quoted(node.name)}, a {node.op_type}"
    return names
