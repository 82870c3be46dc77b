"""Finding the sizes at which a model's branches fit together.

A U-Net halves an image and doubles it again, and then joins it to what it was. That works only for
even sizes, which nothing in its file says.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import lcm

from ...core.sizes import Polynomial, Size, Variable, ceil_divided, value_at, variables_of
from ...emitters.guards import equality
from ..graph.graph import Graph
from ..graph.ir import body_of, functions_of
from ..graph.sizes import RESHAPES
from ..model import MAIN
from ..signature import Input, Period, ranges_of
from .broadcasts import assumed_equal
from .editor import Editor

_LONGEST_PERIOD = 1024


def _gaps(graph: Graph) -> Iterator[Size]:
    """Yield the differences of the sizes that every call of `main` takes to be equal."""
    main = functions_of(graph.module).get(MAIN)
    for op in body_of(main) if main else ():
        pairs = [
            [shape[axis] if (shape := graph.shape(value)) else None for value, axis in pair]
            for pair in assumed_equal(op)
        ]
        if op.name in RESHAPES:
            pairs.append([graph.count(op.operands[0]), graph.count(op.result)])
        yield from (a - b for a, b in pairs if a is not None and b is not None and a != b)


def _period_of(size: Size) -> int:
    terms = size.terms if isinstance(size, Polynomial) else ()
    divisions = [each.division for monomial, _ in terms for each in monomial if each.division]
    return lcm(*(divisor * _period_of(dividend) for dividend, divisor in divisions))


def periods_of(graph: Graph) -> list[Period]:
    gaps, periods = defaultdict(list), []
    for gap in dict.fromkeys(_gaps(graph)):
        for variable in variables_of([gap]) if _period_of(gap) > 1 else ():
            gaps[variable].append(gap)
    for variable, own in gaps.items():
        if (length := lcm(*map(_period_of, own))) > _LONGEST_PERIOD:
            continue
        point = dict.fromkeys(variables_of(own), length * _LONGEST_PERIOD)
        fitting = [
            rest
            for rest in range(length)
            if not any(value_at(gap, point | {variable: point[variable] + rest}) for gap in own)
        ]
        period = Period(variable, length, tuple(fitting))
        if len(fitting) < length and period.nearest(variable.low) is not None:
            periods.append(period)
    return periods


def in_even_steps(periods: Iterable[Period]) -> dict[Variable, Size]:
    """Write each dimension whose fitting sizes are evenly spaced as such a size, so that those of
    the branches come out the same."""
    found = {}
    for period in periods:
        step, first = period.length // len(period.remainders), period.remainders[0]
        if period.remainders == tuple(range(first, period.length, step)):
            steps = ceil_divided(Polynomial.of(period.variable) - first, step)
            found[period.variable] = step * steps + first
    return found


def guard_steps(graph: Graph, inputs: Sequence[Input]) -> None:
    """Refuse a call with any other size. Simplifying sizes afterwards would remove this guard."""
    editor = Editor(graph)
    for name, variable in ranges_of(inputs).items():
        if (size := graph.steps.get(variable)) is not None:
            start = body_of(functions_of(graph.module)[MAIN])[0]
            (period,) = (each for each in inputs[0].periods if each.variable == variable)
            first, step = period.remainders[0], period.length // len(period.remainders)
            offset = f"{first} more than " if first else ""
            message = f"{name} must be {offset}a multiple of {step}, for the model's joins to fit"
            values = [editor.index(each, start) for each in (Polynomial.of(variable), size)]
            editor.splice(equality(message), values, start)
