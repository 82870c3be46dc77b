"""A few rows times constant weights, which is bound by memory.

It reads the same panels as the loop nest, several at a time and each from end to end.
"""

from ....core.arithmetic import ceil_div
from ....core.elements import BYTES
from ....emitters.builder import Index
from ....emitters.loops import Values
from ..sources.panels import ConstantPanels


def stream(weights: ConstantPanels, registers: int, height: int) -> None:
    code, micro, workgroup, nr = weights.code, weights.micro, weights.workgroup, weights.nr
    panels, lanes, rhs = workgroup.panels, range(0, nr, code.lanes), workgroup.rhs.buffer
    fitting = max(1, (registers - height - 2) // (height * len(lanes)))
    streams = min(weights.config["streams"] or 1, fitting, panels)
    unrolling = ceil_div(rhs.line_length, nr * micro.depth)
    ahead = weights.config["ahead"] // BYTES[rhs.element]
    groups = ceil_div(panels, streams)
    with code.loop("group", *workgroup.share(groups)) as group:
        # Each stream goes on from one panel into the next. Past the end, the last is repeated.
        own = [code.minimum(group + number * groups, panels - 1) for number in range(streams)]

        def step(k: Index, totals: Values) -> Values:
            rows = [micro.broadcast(workgroup.lhs.at(i, k * micro.depth)) for i in range(height)]
            places = (weights.at(0, panel, k) + at * micro.depth for panel in own for at in lanes)
            # The tile is transposed, so that it is the few rows that stay in registers.
            return micro.update(map(micro.words, places), rows, totals, is_swapped=True)

        def prefetch(k: Index) -> None:
            for panel in own if ahead else ():
                code.prefetch(weights.at(0, panel, k) + ahead, 1, unrolling * nr * micro.depth)

        zeros = [code.zeros()] * (height * streams * len(lanes))
        totals = code.unrolled((0, workgroup.k_words), unrolling, zeros, step, prefetch)
        spilled = workgroup.spill(totals, code.lane_type)
        with code.loop("stream", 0, streams) as number, code.loop("row", 0, height) as row:
            panel = code.minimum(group + number * groups, panels - 1)

            def finish(width: int) -> None:
                for at, valid in code.split(width):
                    total = code.load(spilled + (number * nr + at) * height + row * code.lanes)
                    total = code.convert(total, code.lane_type, workgroup.element)
                    workgroup.finish(0, row, panel * nr + at, valid, total)

            code.by_size(panel, workgroup.n, nr, finish)
