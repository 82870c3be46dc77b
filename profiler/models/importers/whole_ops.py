"""Keeping an operation whole while IREE lowers the ops around it."""

from collections.abc import Sequence

from ...emitters.builder import Function, Tensor, names_of
from ..graph.ir import Module, Value
from ..graph.whole_ops import operation_of, symbol_of
from .torch_dialect import declare, from_builtin, insert, tensor_like, to_builtin


def write_whole(
    module: Module, form: Sequence[str], operands: Sequence[Value], like: Sequence[Value]
) -> list[Value]:
    """Write a dispatch on torch tensors, at the insertion point. The results get the types that
    `like` has."""
    shapes = [tensor_like(f"%size{place}", each).shape for place, each in enumerate(operands)]
    operation = operation_of(form, shapes)
    symbol, function = symbol_of(form), Function("whole")
    declaration = f"""flow.executable private @{symbol} {{
      flow.executable.export public @run
      builtin.module {{ func.func private @run() }}
    }}"""
    declare(module, declaration)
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
    returned = insert(f"{text}\n{declaration}", list(map(to_builtin, operands, tensors)))
    return list(map(from_builtin, returned, results, (each.type for each in like)))
