"""Reading and adding ops of the torch dialect, in which both ONNX and PyTorch models arrive."""

import re
from collections.abc import Sequence

from iree.compiler import ir

from ..graph.ir import Op, Value, inline
from .signatures import TORCH_TENSOR


def kind_of(op: Op | None) -> str:
    """Name an ONNX or an ATen op, without its dialect or its overload."""
    if op is not None and op.name == "torch.operator":
        return str(op.attributes["name"].value).removeprefix("onnx.")
    return op.name.split(".")[2] if op is not None and op.name.startswith("torch.aten.") else ""


def type_of(value: Value) -> tuple[list[str], str]:
    """Return a torch tensor's sizes and element type, which is empty for any other value."""
    match = TORCH_TENSOR.fullmatch(str(value.type))
    return (re.findall(r"[\d?]+", match[1]), match[2]) if match else ([], "")


def insert(text: str, arguments: Sequence[Value]) -> list[Value]:
    """Put a function's body at the current insertion point, and return its results."""
    parsed = ir.Module.parse(text)
    return inline(parsed.body.operations[0], arguments, ir.InsertionPoint.current.ref_operation)[1]
