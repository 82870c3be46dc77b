"""The matcher of softmax and the norms."""

from functools import partial

from ....core.sizes import Size
from ....emitters.epilogue import REDUCE, Epilogue
from ....operations.base import Operation
from ....operations.norm import Norm
from ....operations.softmax import Softmax
from ...graph.expressions import UnreadableError
from ..match import Reading
from ..regions import is_reduction
from ..row_programs import row_matches

_ROOTS = ("math.rsqrt", "math.sqrt", "math.powf")


def _named(rows: Size, length: int, epilogue: Epilogue) -> Operation:
    reductions = [step.attribute for step in epilogue.steps if step.op == REDUCE]
    ops, sizes = {step.op for step in epilogue.steps}, {"rows": rows, "length": length}
    if "math.exp" in ops and "arith.addf" in reductions and any("max" in r for r in reductions):
        return Softmax.sized(Softmax.kinds[0], **sizes)
    if ops.isdisjoint(_ROOTS) or set(reductions) != {"arith.addf"}:
        raise UnreadableError
    adds = any(each.dims == "mn" for each in epilogue.operands)
    kind = "rms_norm" if len(reductions) == 1 else "layer_norm"
    return Norm.sized(kind, **sizes, adds_residual=adds)


READINGS = [Reading("rows", 0.5, is_reduction, partial(row_matches, name=_named))]
