"""Keeping a pad apart from the strided insert that follows it.

MLIR folds a pad into an insertion by adding their offsets, and forgets the insertion's stride.
It does so while IREE lowers the torch dialect, so this has to come first.
"""

import re

from iree.compiler import ir

from ..graph.ir import Module, Op, Value, ops_of_functions, producer
from .torch_dialect import kind_of, type_of

_PADS = ("Pad", "pad", "constant_pad_nd")
_NEVER_FOLDED = re.compile("conv|matmul|mm$|linear", re.IGNORECASE)


def separate_pads_from_strided_inserts(module: Module) -> None:
    """Put two ops between them that undo each other, which the fold does not see through."""
    for op in ops_of_functions(module):
        place = _inserted_operand(op)
        if place is None or not _may_be_padded(value := op.operands[place]):
            continue
        name = "torch.aten.neg" if "f" in type_of(value)[1] else "torch.aten.bitwise_not"
        with module.context, op.location, ir.InsertionPoint(op):
            for _ in range(2):
                value = ir.Operation.create(name, [value.type], [value]).result
        op.operands[place] = value


def _inserted_operand(op: Op) -> int | None:
    """Return the place of the operand that the op's lowering inserts with a stride, if any."""
    kind = kind_of(op)
    if kind in ("convolution", "_convolution"):
        is_transposed = producer(op.operands[6])
        return 0 if is_transposed is None or "true" in str(is_transposed) else None
    if kind == "slice_scatter":
        return 1
    return 0 if kind.startswith(("ConvTranspose", "conv_transpose")) else None


def _may_be_padded(value: Value) -> bool:
    """Any op but a product might be folded away, and leave the pad exposed."""
    while (op := producer(value)) and len(op.operands) and not _NEVER_FOLDED.search(kind_of(op)):
        if kind_of(op) in _PADS:
            return True
        value = op.operands[0]
    return False
