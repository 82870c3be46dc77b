"""Making use of the ranges of a model's dynamic dimensions, and holding callers to them."""

from collections.abc import Mapping, Sequence

from iree.compiler import ir

from ...core.sizes import Polynomial, Size
from ...emitters.guards import refusal
from ..graph.graph import Graph
from ..graph.ir import (
    Module,
    Op,
    Value,
    body_arguments,
    body_of,
    defining_op,
    element_of,
    functions_of,
    ops_of_functions,
    producer,
)
from ..signature import Input, ends_of, sums_of
from .editor import Editor, tidied

_MOST_PASSES = 4


def with_known_sizes(graph: Graph) -> Graph:
    """Compute sizes from those of the inputs, and drop the checks that always hold."""
    for _ in range(_MOST_PASSES if graph.sizes.integers else 0):
        editor, count = Editor(graph), len(graph.ops)
        for value, size in list(graph.sizes.integers.items()):
            op = defining_op(value)
            if op.name != "arith.constant" and isinstance(size, int):
                value.replace_all_uses_with(editor.constant(str(size), value.type, op))
            elif op.name == "tensor.dim" and producer(op.operands[0]) is not None:
                value.replace_all_uses_with(editor.index(size, op))
            elif op.name == "tensor.extract" and element_of(value) != "i1":
                index = editor.index(size, op)
                cast = editor.create("arith.index_cast", value.type, [index], op)
                value.replace_all_uses_with(cast)
        graph = tidied(graph)
        if len(graph.ops) == count:
            break
    return graph


def with_plain_sizes(graph: Graph) -> Graph:
    """Give equal sizes one value. Where IREE finds out late that two of a dispatch's sizes are
    equal, it may count the workgroups from another size, and leave a part of the result out."""
    editor, plain = Editor(graph), dict[tuple[object, Size], Value]()
    roots = set(graph.sizes.found.values())

    def value_of(size: Size, before: Op) -> Value:
        if (before.block, size) not in plain:
            plain[before.block, size] = editor.index(size, before)
        return plain[before.block, size]

    for op, value in [(each, each.result) for each in graph.ops if len(each.results) == 1]:
        size, shape = graph.sizes.integer(value), graph.shape(value)
        is_root = value in roots or (op.name == "tensor.dim" and producer(op.operands[0]) is None)
        if isinstance(size, Polynomial) and element_of(value) == "index" and not is_root:
            value.replace_all_uses_with(value_of(size, op))
        elif op.name == "tensor.reshape" and shape and (own := graph.shape(op.operands[0])):
            source = op.operands[0]
            sizes = [
                [value_of(n, op) for axis, n in enumerate(each) if kind.is_dynamic_dim(axis)]
                for each, kind in ((own, source.type), (shape, value.type))
            ]
            counts = ir.DenseI32ArrayAttr.get([1, *map(len, sizes)], op.context)
            operands = [source, *sizes[0], *sizes[1]]
            value.replace_all_uses_with(
                editor.create(
                    "flow.tensor.reshape", value.type, operands, op, operandSegmentSizes=counts
                )
            )
    return tidied(graph)


def guard_ranges(graph: Graph, inputs: Mapping[str, Sequence[Input]]) -> None:
    """Make a call outside the ranges fail before any kernel runs."""
    editor = Editor(graph)
    for name, function in functions_of(graph.module).items():
        start, firsts = body_of(function)[0], dict[Size, Value]()
        sums = sums_of(inputs.get(name, ()))
        for argument, each in zip(body_arguments(function), inputs.get(name, ()), strict=False):
            for axis, size in enumerate(each.shape):
                if not isinstance(size, Polynomial):
                    continue
                value = editor.dimension(argument, axis, start)
                low, high = ends_of([each])[each.dims[axis]]
                like = "those that share its name"
                if terms := sums.get(each.dims[axis]):
                    firsts[size], like = editor.index(size, start), " + ".join(map(str, terms))
                message = (
                    f"dimension {axis} of {each.name} must be in {low}..{high}, and equal to {like}"
                )
                text = _guard(low, high, message)
                editor.splice(text, [value, firsts.setdefault(size, value)], start)


def _guard(low: int, high: int, message: str) -> str:
    return f"""func.func @guard(%size: index, %first: index) {{
      %low = arith.constant {low} : index
      %high = arith.constant {high} : index
      %is_above = arith.cmpi sge, %size, %low : index
      %is_below = arith.cmpi sle, %size, %high : index
      %is_same = arith.cmpi eq, %size, %first : index
      %is_within = arith.andi %is_above, %is_below : i1
      %is_valid = arith.andi %is_within, %is_same : i1
      {refusal("%is_valid", message)}
      return
    }}"""


def drop_repeated_guards(module: Module) -> None:
    """Keep the first check of each condition. IREE ends a submission to the device at every check,
    and each layer of a decoder has the same ones."""
    checked = set[tuple[object, Value]]()
    for op in ops_of_functions(module):
        if op.name == "cf.assert":
            if (key := (op.block, op.operands[0])) in checked:
                op.erase()
            checked.add(key)
