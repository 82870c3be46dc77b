"""Keeping a recurrent layer whole while IREE lowers the ops around it."""

from collections.abc import Sequence

from iree.compiler import ir

from ...core.sizes import ranged
from ...emitters.builder import Function, Tensor, names_of
from ...operations.recurrence import Recurrence
from ..graph.ir import Module, Value
from ..graph.recurrences import symbol_of
from .torch_dialect import insert, type_of


def write_recurrence(
    module: Module, form: Sequence[str], operands: Sequence[Value], like: Sequence[Value]
) -> list[Value]:
    """Write a dispatch on torch tensors, at the insertion point. `form` is the kind, the direction
    and the variant, and the results get the types that `like` has."""
    steps, batch = (
        ranged(f"%size{axis}", 1, 2) if size == "?" else int(size)
        for axis, size in enumerate(type_of(operands[0])[0][:2])
    )
    operation = Recurrence.sized(
        form[0],
        steps=steps,
        batch=batch,
        hidden=int(type_of(operands[1])[0][2]),
        direction=form[1],
        variant=form[2],
        has_lengths=type_of(operands[-1])[1] == "si32",
    )
    symbol, function = symbol_of(*form), Function("recurrence")
    declaration = f"""flow.executable private @{symbol} {{
      flow.executable.export public @run
      builtin.module {{ func.func private @run() }}
    }}"""
    if symbol not in ir.SymbolTable(module.operation):
        parsed = ir.Module.parse(declaration)
        parsed.body.operations[0].clone(ir.InsertionPoint(module.body))
    tensors = [Tensor(function.fresh(x.name), x.shape, x.element) for x in operation.inputs]
    results = [Tensor(function.fresh(x.name), x.shape, x.element) for x in operation.outputs]
    taken, given = (
        ", ".join(function.sized(x.type, x.shape) for x in part) for part in (tensors, results)
    )
    function.line(
        f"{names_of(results)} = flow.dispatch @{symbol}::@run({names_of(tensors)})"
        f" : ({taken}) -> ({given})"
    )
    text = function.definition(function.symbol, tensors, results)
    returned = insert(f"{text}\n{declaration}", list(map(_to_builtin, operands, tensors)))
    return list(map(_from_builtin, returned, results, like))


def _torch_type(tensor: Tensor) -> ir.Type:
    sizes = ",".join(str(size) if isinstance(size, int) else "?" for size in tensor.shape)
    return ir.Type.parse(f"!torch.vtensor<[{sizes}],{tensor.element.replace('i', 'si')}>")


def _converted(op: str, value: Value, kind: ir.Type) -> Value:
    return value if value.type == kind else ir.Operation.create(op, [kind], [value]).result


def _to_builtin(value: Value, tensor: Tensor) -> Value:
    cast = _converted("torch.tensor_static_info_cast", value, _torch_type(tensor))
    return _converted("torch_c.to_builtin_tensor", cast, ir.Type.parse(tensor.type))


def _from_builtin(value: Value, tensor: Tensor, like: Value) -> Value:
    own = _converted("torch_c.from_builtin_tensor", value, _torch_type(tensor))
    return _converted("torch.tensor_static_info_cast", own, like.type)
