"""Checking each piece against the ops that it replaces, as they are written."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ...core.arrays import Array
from ...core.elements import is_float
from ...core.program import with_flags
from ...core.sizes import value_at
from ...measure.evaluation import Evaluator
from ...operations.cases import Case, random_array
from ...recipes.programs import KEEP_F64, Piece, emit_piece
from ..graph.graph import Graph
from ..graph.interpreter import Interpreter
from ..graph.ir import Value, element_of
from ..matching.match import Match
from ..matching.sites import Site
from ..matching.step_functions import STEP_FUNCTIONS
from ..planning.plan import Plan
from ..rewriting.pieces import piece_of
from ..samples import ModelWorkload, relative_error

# This share of a step function's inputs may round to its other side.
_FLIPS = 0.002
# A dynamic size is checked this far into its range: past a register tile, and a multiple of none.
_CHECKED_SIZE = 19


def checked(evaluator: Evaluator, graph: Graph, sites: Sequence[Site], plan: Plan) -> Plan:
    """Return the plan without the replacements that fail, so that each costs only its own op."""
    keys, matches = {}, {}
    for place, (site, part) in enumerate(zip(sites, plan.parts, strict=True)):
        if site.match and part.config and part.is_replaced:
            keys[place] = piece_of(graph, site.match), part.config
            matches[keys[place]] = site.match
    flags = with_flags(plan.flags, [KEEP_F64])
    programs = {
        key: replace(
            emit_piece(*key, evaluator.target, stands_alone=True), flags=flags, evidence=()
        )
        for key in matches
    }
    parts = list(plan.parts)
    for trial in evaluator.build(programs):
        with suppress(NotImplementedError):  # Then the whole model's check has to do.
            cases = _cases(graph, matches[trial.label], trial.label[0])
            evaluator.runner.use(ModelWorkload([cases[0].inputs], cases))
            evaluator.verify([trial])
        for place, key in keys.items():
            if key == trial.label and not trial.is_running:
                reason = f"its replacement failed its check: {trial.reason}"
                parts[place] = parts[place].left_alone(reason)
    return replace(plan, parts=tuple(parts))


def _cases(graph: Graph, match: Match, piece: Piece) -> list[Case]:
    """Integers take their whole range. Whole numbers land exactly on a step function's steps."""
    point = {each: min(each.high, each.low + _CHECKED_SIZE) for each in piece.variables}
    bases = [view.base for view in match.operands]
    random, cases = np.random.default_rng(4), list[Case]()
    has_step = any(step.op in STEP_FUNCTIONS for step in piece.epilogue.steps)
    for label in ("full-range inputs", "whole numbers")[: 2 if has_step else 1]:
        given: dict[Value, Array] = {}
        for base in bases:
            is_copy = any(view.base in bases for view in graph.origins(graph.dense_view(base))[1:])
            if not is_copy and not graph.is_constant(base):
                shape = [value_at(size, point) for size in graph.shape(base) or ()]
                array = random_array(random, shape, element_of(base))
                is_whole = cases and is_float(element_of(base))
                given[base] = np.asarray(np.rint(8 * array), array.dtype) if is_whole else array
        interpreter = Interpreter(graph, given, point)
        inputs = [
            *map(interpreter.array, bases),
            *(np.zeros(point[v], np.int8) for v in piece.variables),
        ]
        expected = list(map(interpreter.array, (match.result, *match.further_results)))
        elements = {
            piece.operation.outputs[0].element,
            element_of(match.result),
            *(step.element for step in piece.epilogue.steps),
        }
        relative = relative_error(elements)
        flips = _FLIPS if has_step else 0
        cases.append(Case(label, inputs, expected, relative=relative, flips=flips))
    return cases
