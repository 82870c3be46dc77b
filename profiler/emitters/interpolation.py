"""Resampling along one axis, as the one linalg op that importers write and a matcher reads."""

from functools import reduce

from .builder import Function, Tensor, signless
from .linalg import indexing_maps


def interpolated(
    function: Function, source: Tensor, axis: int, indices: Tensor, weights: Tensor | None = None
) -> Tensor:
    """Add up the elements that each tap of a table [tap, new place] points to, times its weight.
    Indices are clamped to the axis, which must not be empty."""
    (taps, length), rank = indices.shape, len(source.shape)
    shape, element = (
        (*source.shape[:axis], length, *source.shape[axis + 1 :]),
        signless(source.element),
    )
    assert isinstance(taps, int)
    into, loops = function.empty(shape, source.element), [f"d{n}" for n in range(rank)]
    last = function.index(source.shape[axis] - 1)
    last = function.value("last", f"arith.index_cast {last} : index to i64")
    result, kinds = function.fresh("interpolated"), ", ".join(['"parallel"'] * rank)
    header = (
        f"{result} = linalg.generic {{{indexing_maps(loops, [loops])}, iterator_types = [{kinds}]}}"
        f" outs({into.name} : {into.type}) {{\n^bb0({function.fresh('unused')}: {element}):"
    )

    def read(tensor: Tensor, *place: str) -> str:
        text = f"tensor.extract {tensor.name}[{', '.join(place)}] : {tensor.type}"
        return function.value("read", text)

    def op(name: str, left: str, right: str, kind: str = element) -> str:
        return function.value("t", f"arith.{name} {left}, {right} : {kind}")

    with function.nested(header, f"}} -> {into.type}"):
        place = [function.value("at", f"linalg.index {loop} : index") for loop in range(rank)]

        def term(tap: int) -> str:
            entry = function.index(tap), place[axis]
            at = op(
                "maxsi",
                op("minsi", read(indices, *entry), last, "i64"),
                function.zero("i64"),
                "i64",
            )
            at = function.value("at", f"arith.index_cast {at} : i64 to index")
            value = read(source, *place[:axis], at, *place[axis + 1 :])
            return op("mulf", value, read(weights, *entry)) if weights else value

        total = reduce(lambda left, right: op("addf", left, right), map(term, range(taps)))
        function.line(f"linalg.yield {total} : {element}")
    function.defined.append(Tensor(result, shape, source.element))
    return function.defined[-1]
