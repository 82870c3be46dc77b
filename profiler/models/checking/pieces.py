"""Checking each piece against the ops that it replaces, as they are written."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...core.arrays import Array
from ...core.elements import is_float
from ...core.program import with_flags
from ...core.sizes import highest, value_at
from ...measure.evaluation import Evaluator
from ...measure.trial import Trial
from ...operations.cases import Case, random_array
from ...recipes.config import Config
from ...recipes.programs import KEEP_F64, Piece, emit_piece
from ..graph.graph import Graph
from ..graph.interpreter import Interpreter
from ..graph.ir import Value, element_of
from ..matching.match import Match
from ..matching.sites import Site
from ..matching.step_functions import STEP_FUNCTIONS
from ..planning.plan import Part, Plan, replacements
from ..rewriting.pieces import piece_of
from ..samples import ModelWorkload, relative_error
from ..signature import Point, distinct_points

# This share of a step function's inputs may round to its other side.
_FLIPS = 0.002
_STEP_OF_BF16 = 2**-7
# A dynamic size is checked past a register tile, at a multiple of none, and at its lowest.
_STEPS_UP = (19, 0)
# The interpreter holds several copies of a piece's weights in f32.
_MOST_WEIGHTS = 1 << 26


class PieceChecker:
    """Remembers its results, so that a second plan costs only its new pieces."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._outcomes: dict[tuple[Piece, Config], Callable[[Part], Part]] = {}

    def checked(self, graph: Graph, sites: Sequence[Site], plan: Plan) -> Plan:
        """Return the plan without the replacements that fail, so that each costs only its op."""
        keys, matches = {}, {}
        for place, (match, config) in replacements(sites, plan).items():
            keys[place] = piece_of(graph, match), config
            matches[keys[place]] = match
        for key, match in matches.items():
            if any(
                highest(graph.count(view.base) or 0) > _MOST_WEIGHTS
                for view in match.operands
                if graph.is_constant(view.base)
            ):
                self._outcomes[key] = partial(
                    replace, unchecked="its weights are too large to interpret"
                )
        flags, target = with_flags(plan.flags, [KEEP_F64]), self._evaluator.target
        programs = {
            key: replace(emit_piece(*key, target, stands_alone=True), flags=flags, evidence=())
            for key in matches
            if key not in self._outcomes
        }
        for trial in self._evaluator.build(programs):
            self._outcomes[trial.label] = self._outcome(graph, matches[trial.label], trial)
        parts = list(plan.parts)
        for place, key in keys.items():
            parts[place] = self._outcomes[key](parts[place])
        return replace(plan, parts=tuple(parts))

    def _outcome(
        self, graph: Graph, match: Match, trial: Trial[tuple[Piece, Config]]
    ) -> Callable[[Part], Part]:
        """Check a piece, and return what to do to each part that it replaces."""
        unchecked, piece = "", trial.label[0]
        try:
            points = [{v: min(v.high, v.low + up) for v in piece.variables} for up in _STEPS_UP]
            cases = [c for at in distinct_points(points) for c in _cases(graph, match, piece, at)]
            self._evaluator.runner.use(ModelWorkload([cases[0].inputs], cases))
            self._evaluator.verify([trial])
        except NotImplementedError as error:
            unchecked = f"the interpreter cannot evaluate {error}"
        if trial.is_running:
            return partial(replace, unchecked=unchecked)
        return partial(Part.left_alone, reason=f"its replacement failed its check: {trial.reason}")


def _cases(graph: Graph, match: Match, piece: Piece, point: Point) -> list[Case]:
    """Make random inputs and, before a step function, also floats that are whole numbers, which
    hit its ties."""
    bases = [view.base for view in match.operands]
    random, cases = np.random.default_rng(4), list[Case]()
    has_step = any(step.op in STEP_FUNCTIONS for step in piece.epilogue.steps)
    for is_whole in (False, True) if has_step else (False,):
        label = "whole numbers" if is_whole else "full-range inputs"
        given: dict[Value, Array] = {}
        for base in bases:
            is_copy = any(view.base in bases for view in graph.origins(graph.dense_view(base))[1:])
            if not is_copy and not graph.is_constant(base):
                shape = [value_at(size, point) for size in graph.shape(base) or ()]
                array = random_array(random, shape, element_of(base))
                if is_whole and is_float(element_of(base)):
                    array = np.asarray(np.rint(8 * array), array.dtype)
                given[base] = piece.operation.away_from_ties(array) if base == bases[0] else array
        interpreter = Interpreter(graph, given, point)
        inputs = [
            *map(interpreter.array, bases),
            *(np.zeros(point[v], np.int8) for v in piece.variables),
        ]
        expected = list(map(interpreter.array, (match.result, *match.further_results)))
        relative, flips = _tolerance(match), _FLIPS if has_step else 0
        spread = [piece.operation.flip_spread] if piece.operation.flip_spread else []
        cases.append(Case(label, inputs, expected, relative=relative, flips=flips, spread=spread))
    return cases


def _tolerance(match: Match) -> float:
    """Work in f32 that is rounded to bf16 once, at its end or inside attention, is off by one step
    of that at most."""
    operation, steps = match.operation, [step.element for step in match.epilogue.steps]
    computed = relative_error([*(each.element for each in operation.outputs), *steps[:-1]])
    last = {element_of(match.result), *steps[-1:]}
    if "bf16" in last or operation.rounds_to_bf16:
        return max(computed, _STEP_OF_BF16)
    return max(computed, relative_error(last))
