"""Writing random draws among torch's ops."""

from iree.compiler import ir

from ...emitters import draws
from ...emitters.builder import Function
from ..graph.ir import Module, Value
from .torch_dialect import declare, from_builtin, insert, tensor_like, to_builtin


def write_draws(module: Module, like: Value, stream: int, result_type: ir.Type) -> Value:
    declare(module, draws.STATE)
    function = Function("draws")
    source = tensor_like("%like", like)
    result = draws.uniform(function, source, stream)
    text = function.definition(function.symbol, [source], [result])
    (drawn,) = insert(f"{text}\n{draws.STATE}", [to_builtin(like, source)])
    return from_builtin(drawn, result, result_type)
