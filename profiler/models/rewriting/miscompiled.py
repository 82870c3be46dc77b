"""Rewriting the linalg ops that IREE compiles to wrong values."""

from typing import Any

from iree.compiler import ir

from ..graph.ir import body_of, defining_op, name_of_producer, ops_of_functions, producer


def avoid_false_rotations(module: Any) -> None:
    """IREE takes `concat(-slice, slice)` of one tensor for a swap of its halves, wherever the
    slices start and whatever their strides. A product with -1 is not taken for that."""
    for op in [each for each in ops_of_functions(module) if each.name == "tensor.concat"]:
        if name_of_producer(op.operands[0]) != "linalg.generic":
            continue
        generic = defining_op(op.operands[0])
        negation, slices = body_of(generic)[0], [generic.operands[0], *list(op.operands)[1:]]
        is_sliced = [name_of_producer(each) for each in slices] == ["tensor.extract_slice"] * 2
        if negation.name != "arith.negf" or not is_sliced or _are_halves(*map(producer, slices)):
            continue
        kind, place = negation.result.type, ir.InsertionPoint(negation)
        with module.context, negation.location, place:
            value = {"value": ir.FloatAttr.get(kind, -1.0)}
            factor = ir.Operation.create("arith.constant", [kind], [], value).result
            product = ir.Operation.create("arith.mulf", [kind], [negation.operands[0], factor])
        negation.result.replace_all_uses_with(product.result)
        negation.erase()


def _are_halves(second: Any, first: Any) -> bool:
    def last(op: Any, name: str) -> int:
        return int(list(op.attributes[f"static_{name}"])[-1])

    starts = last(first, "offsets"), last(second, "offsets")
    is_dense = last(first, "strides") == last(second, "strides") == 1
    return is_dense and starts == (0, last(first, "sizes"))
