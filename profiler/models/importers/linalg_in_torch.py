"""Putting ops that the emitters write among those of the torch dialect."""

from collections.abc import Mapping

from ...core.sizes import Polynomial, Variable
from ...emitters.builder import Function, Tensor
from ..graph.ir import Value
from .torch_dialect import from_builtin, insert, to_builtin, type_of


def unbounded_tensor(name: str, value: Value) -> Tensor:
    """Describe a torch tensor, with a variable of its own for each dynamic size."""
    sizes, element = type_of(value)
    shape = (
        Polynomial.of(Variable(f"{name}_size{axis}")) if size == "?" else int(size)
        for axis, size in enumerate(sizes)
    )
    return Tensor(name, tuple(shape), element.lstrip("su"))


def spliced(
    function: Function, given: Mapping[Tensor, Value], result: Tensor, like: Value
) -> Value:
    """Put the function's body at the insertion point, and give its result the type of `like`."""
    text = function.definition(function.symbol, list(given), [result])
    (value,) = insert(text, list(map(to_builtin, given.values(), given)))
    return from_builtin(value, result, like.type)
