"""Affine maps whose results are sums of multiples of loops."""

import re
from collections.abc import Sequence
from functools import cache

from iree.compiler.dialects import linalg as linalg_dialect

from ...core.sizes import Shape, Size
from ...emitters.layouts import Layout
from .ir import Op

ATTENTION = "iree_linalg_ext.attention"
LinearIndex = tuple[tuple[tuple[int, int], ...], int]
"""An index is a sum of loops, each with its coefficient, plus a constant."""


def linear_maps(op: Op) -> list[tuple[LinearIndex, ...]] | None:
    """Return the map of each operand of a linalg op, or None for any other op or kind of index."""
    if op.name.startswith("linalg."):
        maps = linalg_dialect.get_indexing_maps(op)
    else:
        maps = op.attributes["indexing_maps"] if op.name == ATTENTION else None
    parsed = [_parsed(str(each)) for each in maps or ()]
    return [each for each in parsed if each is not None] if parsed and None not in parsed else None


@cache
def _parsed(text: str) -> tuple[LinearIndex, ...] | None:
    indices = []
    for result in filter(None, text.partition("-> (")[2].removesuffix(")>").split(", ")):
        terms, constant = [], 0
        for term in result.split(" + "):
            if term.isdigit():
                constant += int(term)
            elif match := re.fullmatch(r"d(\d+)(?: \* (\d+))?", term):
                terms.append((int(match[1]), int(match[2] or 1)))
            else:
                return None
        indices.append((tuple(terms), constant))
    return tuple(indices)


def plain_loop(index: LinearIndex) -> int | None:
    terms, constant = index
    return terms[0][0] if len(terms) == 1 and terms[0][1] == 1 and not constant else None


def loop_sizes(
    maps: Sequence[Sequence[LinearIndex]], shapes: Sequence[Sequence[Size]]
) -> Shape | None:
    """Return each loop's size, or None unless the dimensions that it alone indexes agree on one."""
    sizes: dict[int, Size] = {}
    for indices, shape in zip(maps, shapes, strict=True):
        for index, size in zip(indices, shape, strict=True):
            loop = plain_loop(index)
            if loop is not None and sizes.setdefault(loop, size) != size:
                return None
    loops = {loop for indices in maps for terms, _ in indices for loop, _ in terms}
    is_whole = sorted(sizes) == sorted(loops) == list(range(len(sizes)))
    return tuple(sizes[loop] for loop in sorted(sizes)) if is_whole else None


def layout_over_loops(
    indices: Sequence[LinearIndex], strides: Sequence[Size], sizes: Shape
) -> Layout:
    """Lay an operand out with an axis for each loop."""
    along: list[Size] = [0] * len(sizes)
    offset: Size = 0
    for (terms, constant), stride in zip(indices, strides, strict=True):
        offset += constant * stride
        for loop, coefficient in terms:
            along[loop] += coefficient * stride
    return Layout.of(([factor] for factor in zip(sizes, along, strict=True)), offset)
