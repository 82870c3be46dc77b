"""Reading and adding ops of the torch dialect, in which both ONNX and PyTorch models arrive."""

import re
from collections.abc import Sequence

from iree.compiler import ir

from ...emitters.builder import Tensor
from ..graph.ir import Module, Op, Value, inline
from ..graph.whole_ops import any_shape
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


def declare(module: Module, text: str) -> None:
    """Add the symbols in the text that the module lacks."""
    parsed, symbols = ir.Module.parse(text), ir.SymbolTable(module.operation)
    for op in parsed.body.operations:
        if op.attributes["sym_name"].value not in symbols:
            op.clone(ir.InsertionPoint(module.body))


def tensor_like(name: str, value: Value) -> Tensor:
    """Describe a torch tensor to the emitters."""
    sizes, element = type_of(value)
    return Tensor(
        name,
        any_shape(name, [None if s == "?" else int(s) for s in sizes]),
        element.removeprefix("s"),
    )


def to_builtin(value: Value, tensor: Tensor) -> Value:
    cast = _converted("torch.tensor_static_info_cast", value, _torch_type(tensor))
    return _converted("torch_c.to_builtin_tensor", cast, ir.Type.parse(tensor.type))


def from_builtin(value: Value, tensor: Tensor, kind: ir.Type) -> Value:
    own = _converted("torch_c.from_builtin_tensor", value, _torch_type(tensor))
    return _converted("torch.tensor_static_info_cast", own, kind)


def _torch_type(tensor: Tensor) -> ir.Type:
    sizes = ",".join(str(size) if isinstance(size, int) else "?" for size in tensor.shape)
    element = re.sub("^i(?!1$)", "si", tensor.element)
    return ir.Type.parse(f"!torch.vtensor<[{sizes}],{element}>")


def _converted(op: str, value: Value, kind: ir.Type) -> Value:
    return value if value.type == kind else ir.Operation.create(op, [kind], [value]).result
