"""Checking each piece against the ops that it replaces, as they are written."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.elements import is_float
from ..core.program import with_flags
from ..core.sizes import value_at
from ..measure.evaluation import Evaluator
from ..operations.cases import Case, random_array
from ..recipes.programs import KEEP_F64, Piece, emit_piece
from .graph.graph import Graph
from .graph.interpreter import Interpreter
from .graph.ir import element_of
from .matching.match import Match
from .plan import Choice, Plan
from .rewriting.pieces import piece_of
from .samples import ModelWorkload, relative_error

# Of the results in front of a step function, so many may round to its other side.
_FLIPS = 0.002
# Into each range: past a register tile, and a multiple of none.
_CHECKED_SIZE = 19


def checked(evaluator: Evaluator, graph: Graph, plan: Plan) -> Plan:
    """Without the configs of those that fail, so that each costs only its own op."""
    pieces = [
        (piece_of(graph, c.site.match), c.config)
        if c.site.match and c.config and not c.config.is_stock
        else None
        for c in plan.choices
    ]
    matches = {
        key: c.site.match
        for key, c in zip(pieces, plan.choices, strict=True)
        if key and c.site.match
    }
    flags = with_flags(plan.flags, [KEEP_F64])
    programs = {
        key: replace(
            emit_piece(*key, evaluator.target, stands_alone=True), flags=flags, evidence=()
        )
        for key in matches
    }
    problems = {}
    for trial in evaluator.build(programs):
        with suppress(NotImplementedError):  # Then the whole model's check has to do.
            cases = _cases(graph, matches[trial.label], trial.label[0])
            evaluator.runner.use(ModelWorkload([cases[0].inputs], cases))
            evaluator.verify([trial])
        if not trial.is_running:
            problems[trial.label] = f"its replacement failed its check: {trial.reason}"
    choices = [
        Choice(choice.site, reason=problems[key]) if key in problems else choice
        for key, choice in zip(pieces, plan.choices, strict=True)
    ]
    return replace(plan, choices=choices)


def _cases(graph: Graph, match: Match, piece: Piece) -> list[Case]:
    """Integers take their whole range. In front of a step, whole reals give exact multiples."""
    point = {each: min(each.high, each.low + _CHECKED_SIZE) for each in piece.variables}
    bases, random, cases = (
        [view.base for view in match.operands],
        np.random.default_rng(4),
        list[Case](),
    )
    for label in ("full-range inputs", "whole numbers")[: 1 + match.feeds_step_function]:
        given: dict[Any, Array] = {}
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
        flips = _FLIPS if match.feeds_step_function else 0
        cases.append(Case(label, inputs, expected, relative=relative, flips=flips))
    return cases
