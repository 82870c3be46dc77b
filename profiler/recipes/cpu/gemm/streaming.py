"""A few rows times constant weights, which is bound by memory.

It reads the same panels as the loop nest, several at a time and each from end to end.
"""

from functools import partial
from itertools import product
from math import prod

from ....core.arithmetic import ceil_div
from ....core.elements import BYTES
from ....core.sizes import highest, lowest
from ....emitters.builder import Index
from ....emitters.loops import Values
from ....emitters.words import CACHE_LINE_BYTES
from ...base import Knob
from .nest import Nest

AHEAD = Knob("ahead", "each panel of weights is prefetched {} bytes ahead", is_minor=True)
STREAMING_KNOBS = (
    Knob("few", "up to {} rows stream the weights instead", highest=8),
    Knob("streams", "they read {} panels at once", highest=16),
    AHEAD,
)


def emit_by_rows(nest: Nest, registers: int) -> None:
    """Pick the kernel by the number of rows: at run time, if that is when it is known."""
    rows, few = nest.workgroup.m, nest.config["few"]

    def stream() -> None:
        heights = range(lowest(rows), min(few, highest(rows)) + 1)
        nest.code.switch(rows, heights, partial(_stream, nest, registers))

    if highest(rows) <= few:
        stream()
    elif lowest(rows) > few:
        nest.emit()
    else:
        nest.code.branch(rows, few + 1, stream, nest.emit)


def _stream(nest: Nest, registers: int, height: int) -> None:
    code, workgroup, nr, n = nest.code, nest.workgroup, nest.nr, nest.operation.n
    panels, lanes, weights = ceil_div(n, nr), range(0, nr, code.lanes), workgroup.rhs.buffer
    fitting = max(1, (registers - height - 2) // (height * len(lanes)))
    streams = min(nest.config["streams"] or 1, fitting, panels)
    line = CACHE_LINE_BYTES // BYTES[weights.element]
    unrolling = ceil_div(line, nr * code.word.depth)
    groups = ceil_div(panels, streams)
    share = code.share(groups, prod(workgroup.grid), workgroup.number)
    with code.loop("group", *share) as group:
        # Each stream goes on from one panel into the next. Past the end, the last is repeated.
        own = [code.minimum(group + stream * groups, panels - 1) for stream in range(streams)]

        def step(k: Index, sums: Values) -> Values:
            words = [
                code.splat(workgroup.lhs.buffer, workgroup.lhs.at(row, k)) for row in range(height)
            ]
            columns = (nest.packed_weights(0, panel, k, lane) for panel in own for lane in lanes)
            totals = iter(sums)
            return [
                code.multiply_add(word, each, next(totals)) for each in columns for word in words
            ]

        def prefetch(k: Index) -> None:
            ahead = nest.config["ahead"] // BYTES[weights.element]
            for panel, offset in product(own, range(0, unrolling * nr * code.word.depth, line)):
                if ahead:
                    code.prefetch(weights, nest.weights_at(0, panel, k) + ahead + offset, level=1)

        zeros = [code.zeros(code.lanes, code.word.element)] * (height * streams * len(lanes))
        sums = code.along_k((0, workgroup.k_words), unrolling, zeros, step, prefetch)
        sum_at = workgroup.spilled(sums, code.word.element)
        with code.loop("stream", 0, streams) as stream, code.loop("row", 0, height) as row:
            panel = code.minimum(group + stream * groups, panels - 1)

            def finish(width: int) -> None:
                for lane, valid in workgroup.vectors(width):
                    total = sum_at((stream * len(lanes) + lane // code.lanes) * height + row)
                    total = code.convert(total, code.lanes, code.word.element, workgroup.element)
                    workgroup.finish(0, row, panel * nr + lane, valid, total)

            code.by_size(panel, n, nr, finish)
