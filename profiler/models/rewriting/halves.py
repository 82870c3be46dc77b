"""Computing a convolutional net of f16 in f32, with only its weights, inputs and outputs in f16.

A CPU has no arithmetic in f16. Rounding each layer's result would cost conversions, and would rule
out Winograd and every operation that is only for f32.
"""

from collections.abc import Iterator
from functools import partial

from iree.compiler import ir

from ...emitters.epilogue import converted
from ..graph.graph import Graph
from ..graph.ir import (
    Op,
    Value,
    body_arguments,
    body_of,
    defining_op,
    element_of,
    functions_of,
    producer,
    splat_literal,
)
from ..graph.scalars import scalar_of
from ..matching.products import is_convolution
from ..model import MAIN
from .editor import Editor

_SOURCES = ("arith.constant", "util.global.load")
_RETYPED = ("linalg.", "tensor.", "arith.", "math.", "flow.tensor.reshape")


def _nested(op: Op) -> Iterator[Op]:
    yield op
    for region in op.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield from _nested(inner.operation)


def _is_half(value: Value) -> bool:
    return element_of(value) == "f16"


def _wide_type(value: Value) -> ir.Type:
    return ir.Type.parse(str(value.type).replace("f16", "f32"), value.type.context)


def widen_halves(graph: Graph) -> bool:
    """Tell whether `main` was changed. The graph is invalid afterwards."""
    main = functions_of(graph.module)[MAIN]
    *top, end = body_of(main)
    if not any(
        len(op.operands) and _is_half(op.operands[0]) and is_convolution(graph, op) for op in top
    ):
        return False
    ops = [
        op
        for each in top
        for op in _nested(each)
        if any(map(_is_half, (*op.operands, *op.results)))
    ]
    crossing = [each for each in (*body_arguments(main), *end.operands) if _is_half(each)]
    if any(graph.shape(value) is None for value in crossing) or not all(
        op.name in _SOURCES or (op.name.startswith(_RETYPED) and "bitcast" not in op.name)
        for op in ops
    ):
        return False
    editor, returned = Editor(graph), [value.type for value in end.operands]
    start = editor.index(0, top[0])
    for value in (*body_arguments(main), *(op.result for op in ops if op.name in _SOURCES)):
        if _is_half(value):
            _widen_source(editor, value, defining_op(start))
    for op in (each for each in ops if each.name not in _SOURCES):
        blocks = (block for region in op.regions for block in region.blocks)
        for value in filter(_is_half, (*op.results, *(a for b in blocks for a in b.arguments))):
            value.set_type(_wide_type(value))
    for op in ops:
        if op.name in ("arith.extf", "arith.truncf") and op.result.type == op.operands[0].type:
            op.result.replace_all_uses_with(op.operands[0])
            op.erase()
    for place, kind in enumerate(returned):
        if (value := end.operands[place]).type != kind:
            narrow = editor.emit(partial(converted, element="f16"), [editor.typed(value, end)], end)
            end.operands[place] = editor.create("tensor.cast", kind, [narrow], end)
    return True


def _widen_source(editor: Editor, value: Value, start: Op) -> None:
    uses, source = (
        [(use.owner.operation, use.operand_number) for use in value.uses],
        producer(value),
    )
    if (literal := splat_literal(value)) is not None and source:
        bits = f"0x{scalar_of(literal, 'f16').astype('f4').view('u4'):08X}"
        is_tensor = isinstance(value.type, ir.ShapedType)
        wide = editor.constant(f"dense<{bits}>" if is_tensor else bits, _wide_type(value), source)
    else:
        if source:
            source.move_before(start)
        wide = editor.emit(partial(converted, element="f32"), [editor.typed(value, start)], start)
        wide = editor.create("tensor.cast", _wide_type(value), [wide], start)
    for user, place in uses:
        if user.name != "tensor.dim":
            user.operands[place] = wide
