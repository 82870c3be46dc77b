"""How far a narrowed build may be from the exact outputs: as far as its own roundings explain.

The interpreter runs the narrowed model as it is written, with none of our kernels, and so shows
what the roundings alone do. Its very values cannot be expected, since a flipped rounding grows.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from math import inf

import numpy as np

from ...core.arrays import Array
from ...measure.evaluation import Evaluator
from ...measure.runner import KernelError
from ...measure.trial import Trial
from ...measure.verify import distance
from ...operations.cases import Case
from ..graph.graph import Graph
from ..graph.interpreter import Interpreter
from ..graph.ir import body_arguments, body_of, element_of, functions_of
from ..graph.scalars import dtype_of
from ..model import MAIN, Model
from ..rewriting.builds import DEFAULT, ModelBuilds
from ..samples import ModelWorkload, sample_point

_LEAST_SPREAD = 0.005
# A build may lose this many times what the interpreter does. Few values leave more to chance.
_TIMES_EXPLAINED, _TIMES_IF_FEW, _FEW_VALUES = 1.6, 4, 256
_TIMES_IF_MOST_AGREE = 6
# Another build of the same plan has to pass too.
_ROOM_FOR_OTHER_BUILDS = 1.2


def allowing_for_rounding(
    workload: ModelWorkload,
    call: Callable[[list[Array]], list[Array]],
    as_written: Callable[[Case], list[Array]],
) -> ModelWorkload:
    """Give each case a spread. `as_written` is slow, so it starts with the smallest case, and runs
    another only if the build loses more there than has been explained."""
    cases = list(workload.checks)
    # An integer that follows from a float may jump by any amount.
    allowed = np.array([inf if e.dtype.kind in "iub" else _LEAST_SPREAD for e in cases[0].expected])
    for place in sorted(range(len(cases)), key=lambda p: sum(a.size for a in cases[p].inputs)):
        case = cases[place]
        allowed = np.maximum(allowed, case.spread or 0)
        spread = allowed
        with suppress(KernelError):  # The check then says what is wrong.
            outputs = call(list(case.inputs))
            if (_distances(outputs, case) * _ROOM_FOR_OTHER_BUILDS > allowed).any():
                triples = zip(outputs, as_written(case), case.expected, strict=True)
                usual, at_most = np.transpose([_explained(*each) for each in triples])
                allowed, spread = np.maximum(allowed, usual), np.maximum(allowed, at_most)
        cases[place] = replace(case, spread=spread.tolist())
    return replace(workload, checks=cases)


def _explained(output: Array, written: Array, expected: Array) -> tuple[float, float]:
    """Return how far off a right build usually is, and how far this one may be.

    One flip can throw a few positions far off, and which do is chance. So a build whose typical
    element errs no more than it should may be further off as a whole.
    """
    if not output.shape == written.shape == expected.shape or not expected.size:
        return 0, 0
    apart = float(np.nan_to_num(distance(written, expected), posinf=0))
    if expected.size < _FEW_VALUES:
        return _TIMES_IF_FEW * apart, _TIMES_IF_FEW * apart
    with np.errstate(invalid="ignore"):
        own, right = (
            np.median(np.nan_to_num(abs(each.astype(np.float64) - expected)))
            for each in (output, written)
        )
    times = _TIMES_IF_MOST_AGREE if own <= _TIMES_EXPLAINED * right else _TIMES_EXPLAINED
    return _TIMES_EXPLAINED * apart, times * apart


def _distances(outputs: list[Array], case: Case) -> Array:
    pairs = zip(outputs, case.expected, strict=True)
    return np.array([distance(a, b) if a.shape == b.shape else inf for a, b in pairs])


class AsWritten:
    """Runs a narrowed model in the interpreter, or where that cannot, as IREE's default build."""

    def __init__(
        self, graph: Callable[[], Graph], builds: ModelBuilds, evaluator: Evaluator
    ) -> None:
        self._graph, self._builds, self._evaluator = cache(graph), builds, evaluator
        self._default: Trial[str] | None = None

    def __call__(self, case: Case) -> list[Array]:
        if not self._default:
            with suppress(NotImplementedError):
                return _interpreted(self._graph(), self._builds.model, case)
            program = self._builds.labelled(self._graph(), []).program
            (self._default,) = self._evaluator.build({DEFAULT: program})
        if not self._default.is_running:
            raise KernelError(self._default.reason)
        return self._evaluator.runner.call(self._default.kernel, list(case.inputs))


def _interpreted(graph: Graph, model: Model, case: Case) -> list[Array]:
    function = functions_of(graph.module)[MAIN]
    pairs = zip(body_arguments(function), case.inputs, strict=True)
    given = {value: array.view(dtype_of(element_of(value))) for value, array in pairs}
    named = {each.name: array for each, array in zip(model.inputs, case.inputs, strict=True)}
    interpreter = Interpreter(graph, given, sample_point(model.inputs, named))
    return interpreter.arrays(list(body_of(function)[-1].operands))
