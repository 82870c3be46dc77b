"""Writing torch ops for the few ONNX ops that IREE would not turn into them."""

from dataclasses import replace
from typing import Any

import onnx_ir
from iree.compiler import ir

from ....emitters.builder import variable
from ...graph.ir import (
    Module,
    Op,
    Value,
    body_arguments,
    body_of,
    ops_of_functions,
    producer,
    users_of,
)
from ..convolution import write_grouped_convolution
from ..draws import write_draws
from ..interpolation import write_interpolation
from ..torch_dialect import from_builtin, insert, kind_of, tensor_like, to_builtin
from ..whole_ops import write_whole

_TORCH_INT16 = 2


def write_torch_ops(module: Module) -> None:
    for op in reversed(ops_of_functions(module)):  # A loop comes after the ops in its body.
        with module.context, op.location, ir.InsertionPoint(op):
            if (results := _replacement(module, op)) is not None:
                for old, new in zip(op.results, results, strict=True):
                    old.replace_all_uses_with(new)
                op.erase()


def _replacement(module: Module, op: Op) -> list[Value] | None:
    match kind_of(op), list(op.operands):
        case "Log1p" | "Expm1" as name, [x]:
            return [_create(f"aten.{name.lower()}", op.result.type, x)]
        case "Cast", [x] if op.attributes["torch.onnx.to"].value == onnx_ir.DataType.INT16:
            return [_create("prims.convert_element_type", op.result.type, x, _int(_TORCH_INT16))]
        case "ReadRow", [x, number]:
            return [_create("aten.select.int", op.result.type, x, _int(0), _item(number))]
        case "WriteRow", [x, number, row]:
            return [_create("aten.select_scatter", op.result.type, x, row, _int(0), _item(number))]
        case "Require", [condition, x]:
            message = {"message": op.attributes["torch.onnx.message"]}
            ir.Operation.create("torch.runtime.assert", [], [_truth(condition)], message)
            return [_cast(x, op.result.type)]
        case "KeptWhole", operands:
            form = op.attributes["torch.onnx.form"].value.split()
            return write_whole(module, form, operands, op.results)
        case "RandomDraws", [like]:
            stream = op.attributes["torch.onnx.stream"].value
            return [write_draws(module, like, stream, op.result.type)]
        case "Prefix", [x, count]:
            return [_prefix(x, count, op.result.type)]
        case "Interpolate", operands:
            return [
                write_interpolation(operands, op.attributes["torch.onnx.axis"].value, op.result)
            ]
        case "GroupedConv", operands:
            group, *steps = (
                op.attributes[f"torch.onnx.{n}"] for n in ("group", "strides", "dilations")
            )
            strides, dilations = ([each.value for each in own] for own in steps)
            return [write_grouped_convolution(operands, group.value, strides, dilations, op.result)]
        case "Loop", [trips, condition, *states]:
            return _loop(op, trips, condition, states)
    return None


def _loop(op: Op, trips: Value, condition: Value, states: list[Value]) -> list[Value]:
    """IREE's own lowering fails on a body that has an index guard in it."""
    (number, _, *carried), (*body, end) = body_arguments(op), body_of(op)
    maker = producer(end.operands[0])
    only_counts = (
        maker and kind_of(maker) == "Identity" and maker.operands[0] == body_arguments(op)[1]
    )
    true = _create("constant.bool", "bool", value=ir.BoolAttr.get(True))
    kinds = [each.type for each in carried]
    operands = [
        _item(trips),
        true if only_counts else _opaque(_truth(condition)),
        *map(_cast, states, kinds),
    ]
    loop = ir.Operation.create("torch.prim.Loop", kinds, operands, regions=1)
    block = loop.regions[0].blocks.append(operands[0].type, *kinds)
    with ir.InsertionPoint(block):
        index, *arguments = block.arguments
        if only_counts:  # Any other loop has no index, and its rule counts the trips.
            for user in users_of(number):
                if user.name == "torch.aten.item":
                    user.result.replace_all_uses_with(index)
            number.replace_all_uses_with(_create("prim.NumToTensor.Scalar", number.type, index))
        for old, new in zip(body_arguments(op)[1:], (condition, *arguments), strict=True):
            old.replace_all_uses_with(new)
        for inner in body:
            block.append(inner)
        again, *results = end.operands
        yielded = [true if only_counts else _truth(again), *map(_cast, results, kinds)]
        ir.Operation.create("torch.prim.Loop.condition", [], yielded)
    return [_cast(new, old.type) for new, old in zip(loop.results, op.results, strict=True)]


def _prefix(x: Value, count: Value, kind: Any) -> Value:
    """Take a vector's first elements. IREE's own slice would hide how few they can be."""
    whole = tensor_like("%whole", x)
    part = replace(whole, shape=(variable("%kept"),))
    text = f"""func.func @prefix(%whole: {whole.type}, %count: !torch.int) -> {part.type} {{
      %axis = arith.constant 0 : index
      %size = tensor.dim %whole, %axis : {whole.type}
      %word = torch_c.to_i64 %count
      %wanted = arith.index_cast %word : i64 to index
      %kept = arith.minui %wanted, %size : index
      %part = tensor.extract_slice %whole[0] [%kept] [1] : {whole.type} to {part.type}
      return %part : {part.type}
    }}"""
    return from_builtin(insert(text, [to_builtin(x, whole), _item(count)])[0], part, kind)


def _opaque(flag: Value) -> Value:
    """IREE never tests the condition of a loop whose first one it can see to be true."""
    bit = ir.IntegerType.get_signless(1)
    for name, kind in (
        ("torch_c.to_i1", bit),
        ("util.optimization_barrier", bit),
        ("torch_c.from_i1", flag.type),
    ):
        flag = ir.Operation.create(name, [kind], [flag]).result
    return flag


def _cast(x: Value, kind: Any) -> Value:
    return x if x.type == kind else _create("tensor_static_info_cast", kind, x)


def _int(number: int) -> Value:
    return _create("constant.int", "int", value=ir.Attribute.parse(f"{number} : i64"))


def _item(x: Value) -> Value:
    return _create("aten.item", "int", x)


def _truth(x: Value) -> Value:
    return _create("aten.Bool.int", "bool", _item(x))


def _create(name: str, kind: Any, *operands: Value, **attributes: Any) -> Value:
    kind = ir.Type.parse(f"!torch.{kind}") if isinstance(kind, str) else kind
    result: Value = ir.Operation.create(f"torch.{name}", [kind], operands, attributes).result
    return result
