"""Typed views of MLIR's ops and values, whose bindings have no usable types, and their helpers."""

import re
from collections.abc import Iterator, MutableSequence, Sequence
from typing import Any, Protocol, TypeAlias

from iree.compiler import ir, passmanager
from iree.compiler.dialects import arith

from ...core.errors import ProfilerError

Module: TypeAlias = Any


class Value(Protocol):
    """An op's result or a block's argument."""

    type: Any
    owner: Any
    uses: Any
    result_number: int

    def __hash__(self) -> int: ...

    def set_type(self, kind: Any) -> None: ...

    def replace_all_uses_with(self, other: "Value") -> None: ...

    def replace_all_uses_except(self, other: "Value", user: "Op") -> None: ...


class Op(Protocol):
    """An operation of any dialect. Its hash changes with its operands, and a value's does not."""

    name: str
    operands: MutableSequence[Value]
    results: Sequence[Value]
    result: Value
    parent: "Op"
    block: object
    location: Any
    context: Any
    regions: Any
    attributes: Any
    opview: Any

    def __hash__(self) -> int: ...

    def clone(self, ip: Any) -> Any: ...

    def move_before(self, other: "Op") -> None: ...

    def erase(self) -> None: ...


def first_diagnostic(error: Any) -> str:
    for diagnostic in error.error_diagnostics:
        place = re.search(r":(\d+):\d+", str(diagnostic.location))
        return (f"line {place[1]}: " if place else "") + str(diagnostic.message)[:300]
    return str(error)[:300]


def run_passes(module: Module, pipeline: str) -> None:
    try:
        with module.context:
            passmanager.PassManager.parse(f"builtin.module({pipeline})").run(module.operation)
    except ir.MLIRError as error:
        raise ProfilerError(first_diagnostic(error)) from None


def functions_of(module: Module) -> dict[str, Op]:
    """Return the functions that have a body, by name."""
    return {
        op.attributes["sym_name"].value: op.operation
        for op in module.body.operations
        if op.operation.name in ("func.func", "util.func") and len(op.regions[0].blocks)
    }


def ops_of_functions(module: Module) -> list[Op]:
    return [op for function in functions_of(module).values() for op in _ops_within(function)]


def _ops_within(op: Op) -> Iterator[Op]:
    """Yield the nested ops in program order, but for the scalar bodies of linalg ops."""
    for region in op.regions:
        for block in region.blocks:
            for view in block.operations:
                yield view.operation
                if not view.operation.name.startswith("linalg."):
                    yield from _ops_within(view.operation)


def producer(value: Value) -> Op | None:
    """Return the op that defines a value, or None for a block's argument."""
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def defining_op(value: Value) -> Op:
    """Return the producer of a value that is known to be no argument."""
    op = producer(value)
    assert op is not None
    return op


def integer_attribute(op: Op, name: str) -> int:
    return int(op.attributes[name].value)


def name_of_producer(value: Value) -> str:
    op = producer(value)
    return str(op.name) if op else ""


def static_shape(value: Value) -> tuple[int, ...] | None:
    kind = value.type
    is_static = isinstance(kind, ir.RankedTensorType) and kind.has_static_shape
    return tuple(kind.shape) if is_static else None


def element_of(value: Value) -> str:
    return str(getattr(value.type, "element_type", value.type))


def body_of(op: Op) -> list[Op]:
    return [view.operation for view in op.regions[0].blocks[0].operations]


def body_arguments(op: Op) -> list[Value]:
    return list(op.regions[0].blocks[0].arguments)


def inline(function: Op, arguments: Sequence[Value], before: Op) -> tuple[list[Op], list[Value]]:
    """Copy a function's body to before an op, with its location. Return the ops and the results."""
    copy = function.clone(ip=False)
    for argument, value in zip(body_arguments(copy), arguments, strict=True):
        argument.replace_all_uses_with(value)
    *body, end = body_of(copy)
    results = list(end.operands)
    end.erase()
    for op in body:
        op.move_before(before)
        op.location = before.location
    return body, results


def users_of(value: Value) -> list[Op]:
    return [use.owner.operation for use in value.uses]


def predicate_of(op: Op) -> str:
    """Return a comparison's predicate, which is empty for any other op."""
    words = {"arith.cmpf": arith.CmpFPredicate, "arith.cmpi": arith.CmpIPredicate}.get(op.name)
    return str(words(op.attributes["predicate"].value)) if words else ""


def splat_literal(value: Value) -> str | None:
    """Return the one number in a scalar or tensor constant, as MLIR writes it."""
    op = producer(value)
    if op is not None and op.name == "linalg.fill":
        same_type = op.operands[0].type == value.type.element_type
        return splat_literal(op.operands[0]) if same_type else None
    if op is None or op.name != "arith.constant":
        return None
    attribute = op.attributes["value"]
    if isinstance(attribute, ir.DenseElementsAttr) and attribute.is_splat:
        attribute = attribute.get_splat_value()
    is_number = isinstance(attribute, ir.FloatAttr | ir.IntegerAttr | ir.BoolAttr)
    return str(attribute).partition(" : ")[0] if is_number else None


def values_read(op: Op) -> Iterator[Value]:
    """Yield the op's operands, and the values that its body takes from outside."""
    yield from op.operands
    for region in op.regions:
        for block in region.blocks:
            own = {*block.arguments, *(r for inner in block.operations for r in inner.results)}
            for inner in block.operations:
                yield from (value for value in values_read(inner.operation) if value not in own)


def node_names(location: object) -> list[str]:
    """Return the source model's names for an op, from its location or the location's text."""
    return list(dict.fromkeys(re.findall(r'"((?:[^"\\]|\\.)+)"(?![:\w])', str(location))))


def resource_bytes(op: Op) -> bytes:
    """Read an op's resource, which the bindings give only as text, after four bytes of header."""
    blob = re.search(r'"0x[0-9A-F]{8}([0-9A-F]*)"', op.clone(ip=False).get_asm())
    return bytes.fromhex(blob[1]) if blob else b""
