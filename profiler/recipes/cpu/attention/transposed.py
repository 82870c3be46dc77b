"""The form of the attention kernel in which each lane holds a query.

Keys and values are then only broadcast, so they need no packing, and the softmax never crosses
lanes. The heads of a group lie side by side in a tile.

for each key head, for each tile of nr queries and heads:
    transpose the queries
    for each block of kc keys that any of them sees:
        score mr keys at a time, and take the block's softmax
        add the weighted values to mr columns of the result at a time
    divide by the sums, and transpose back
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from math import log

from ....core.arithmetic import ceil_div, round_up
from ....core.sizes import highest, lowest
from ....emitters.activations import bounded, exp2_of_negative, fast_ops, minus_infinity
from ....emitters.builder import Index
from ....emitters.epilogue import CONSTANT, Epilogue, Step, evaluate
from ....emitters.loops import Range, Values
from ....emitters.vectors import Buffer
from ..gemm.workgroup import K_GRANULE
from ..microkernels.portable import Fma
from ..sources.packing import transpose_lines
from .kernel import KEY, LOWEST_FINITE, QUERY, VALUE, AttentionKernel

_KEYS_OF_A_FETCH = 4


class TransposedTiles:
    def __init__(self, kernel: AttentionKernel) -> None:
        self.kernel, self.code, self.micro = kernel, kernel.code, kernel.micro
        self.operation = operation = kernel.operation
        self.mr, self.nr, self.kr, self.kc = (kernel.config[k] for k in ("mr", "nr", "kr", "kc"))
        self.epilogue = _in_base_two(kernel.epilogue)
        self.exp2 = partial(exp2_of_negative, self.code)
        self.rows = kernel.queries * operation.group
        self.depths = {KEY: operation.depth, VALUE: operation.value_depth}
        self.stride = round_up(max(self.depths.values()), self.code.lanes)
        # These have a row of nr for each step of the depth, each column and each key.
        self.queries = kernel.scratch(round_up(operation.depth, K_GRANULE) * self.nr)
        self.totals = kernel.scratch(self.stride * self.nr)
        self.scores = kernel.scratch((self.kc + self.mr) * self.nr)
        self.staged = kernel.scratch(self.nr * self.stride)
        self.factors = kernel.scratch(self.nr)
        self.ends = kernel.scratch(2 * self.nr, "i32")
        self.copies = {
            operand: kernel.scratch((operation.keys + self.micro.depth - 1) * depth, self.micro.lhs)
            for operand, depth in self.depths.items()
            if self._is_worth_copying(operand)
        }

    def _is_worth_copying(self, operand: int) -> bool:
        """Rows that lie far apart fill only some of a cache's sets."""
        strides = [stride for _, stride in self.kernel.layouts[operand].axes[1]]
        is_apart = strides != [self.depths[operand]] and highest(self.rows) > self.nr
        needs_words = operand == VALUE and self.micro.depth > 1
        return is_apart or needs_words or self.kernel.inputs[operand].element != self.micro.lhs

    def _row(self, operand: int, head: Index, key: Index) -> Buffer:
        """The copied values of the keys that make a word are interleaved."""
        if operand in self.copies:
            return self.copies[operand] + key * self.depths[operand]
        return self.kernel.row(operand, head, key)

    def emit(self) -> None:
        """Workgroups take the tiles in turn, because under a causal mask later ones are longer."""
        code, kernel, lanes = self.code, self.kernel, self.code.lanes
        place, count = kernel.place[1], kernel.grid[1]
        turns = code.divide(code.ceil_divide(self.rows, self.nr) + count - 1 - place, count)
        with code.loop("key_head", *kernel.share(kernel.key_heads, 0)) as key_head:
            head = key_head * self.operation.group
            self._copy(head)
            with code.loop("tile", 0, turns) as turn:
                first = (turn * count + place) * self.nr
                height = code.minimum(self.rows - first, self.nr)
                vectors = code.ceil_divide(height, lanes)
                self._stage(head, first, height, vectors)
                attend = partial(self._attend, head, first, height)
                code.switch(vectors, self._vector_counts(), attend)
                self._store(head, first, height)

    def _vector_counts(self) -> list[int]:
        sizes = range(lowest(self.rows), highest(self.rows) + 1)[: self.nr]
        heights = {min(highest(self.rows), self.nr), *((size - 1) % self.nr + 1 for size in sizes)}
        return sorted({ceil_div(height, self.code.lanes) for height in heights})

    def _copy(self, head: Index) -> None:
        code, kernel = self.code, self.kernel
        first, stop = kernel.seen_keys(head, 0)[0], kernel.seen_keys(head, kernel.queries - 1)[1]
        for operand in self.copies:
            count = self.micro.depth if operand == VALUE else 1
            with code.loop("key", first, stop, count) as key:
                # A last, odd key is repeated, and gets a weight of 0.
                keys = key, *(code.minimum(key + step, stop - 1) for step in range(1, count))
                rows, to = (
                    [kernel.row(operand, head, k) for k in keys],
                    self._row(operand, head, key),
                )
                for row in rows:
                    kernel.prefetch_later(operand, row)
                for at, valid in code.split(self.depths[operand]):
                    loaded, element = [code.load(row + at, valid) for row in rows], rows[0].element
                    vector, lanes = code.interleave(loaded, element, code.lanes), count * code.lanes
                    vector = code.convert(vector, element, to.element, lanes)
                    code.store(vector, to + at * count, valid * count, lanes)

    def _owner(self, head: Index, row: Index) -> tuple[Index, Index]:
        """Return the head and the query of one of a key head's rows."""
        query, member = self.code.digits(row, [self.kernel.queries, self.operation.group])
        return head + member, query

    def _stage(self, head: Index, first: Index, height: Index, vectors: Index) -> None:
        """Lanes past the last row repeat it."""
        code, kernel, lanes, depth = self.code, self.kernel, self.code.lanes, self.operation.depth
        with code.loop("lane", 0, vectors * lanes) as lane:
            owner = self._owner(head, first + code.minimum(lane, height - 1))
            kernel.stage_query(*owner, self.staged + lane * self.stride)
            for side, end in enumerate(
                kernel.seen_keys(*owner) if self.operation.is_causal else ()
            ):
                code.store(code.spread_index(end), self.ends + side * self.nr + lane, 1)
        with code.loop("lane", 0, vectors * lanes, lanes) as lane:
            lines = [self.staged + (lane + each) * self.stride for each in range(lanes)]
            words = 0, depth // self.micro.depth
            transpose_lines(self.micro, lines, depth, words, self.queries + lane, self.nr)
            with code.loop("column", 0, self.stride) as column:
                code.store(code.zeros(), self.totals + column * self.nr + lane)

    def _attend(self, head: Index, first: Index, height: Index, vectors: int) -> None:
        code, kernel = self.code, self.kernel
        lanes = range(0, vectors * code.lanes, code.lanes)
        top, bottom = (kernel.seen_keys(*self._owner(head, first + at)) for at in (0, height - 1))

        def block(start: Index, state: Values) -> Values:
            before, sums = state[:vectors], state[vectors:]
            count = code.minimum(bottom[1] - start, self.kc)
            fetch = partial(self._fetch_rows, head, first, start - top[0])
            peaks = self._score(head, (start, start + count), lanes, before, fetch)
            if self.operation.is_causal:
                hidden = code.maximum(start + count - top[1], bottom[0] - start)
                hide = partial(self._hide, start, count, lanes, before)
                peaks = code.choose((0, hidden), code.register, hide, peaks)
            for number, lane in enumerate(lanes):
                factor = self.exp2(code.op("arith.subf", before[number], peaks[number]))
                code.store(factor, self.factors + lane)
            added = self._exponentiate(count, lanes, peaks)
            factors = [code.load(self.factors + lane) for lane in lanes]
            sums = list(map(code.multiply_add, sums, factors, added))
            with code.loop("column", 0, self.operation.value_depth, self.mr) as column:
                add = partial(self._add_values, head, (start, start + count), lanes, column)
                code.by_size(code.divide(column, self.mr), self.operation.value_depth, self.mr, add)
            return [*peaks, *sums]

        state = [code.repeated(LOWEST_FINITE)] * vectors + [code.zeros()] * vectors
        state = code.carry("block", (top[0], bottom[1], self.kc), state, code.register, block)
        for lane, total in zip(lanes, state[vectors:], strict=True):
            scaled = kernel.divider(total)
            with code.loop("column", 0, self.operation.value_depth) as column:
                place = self.totals + column * self.nr + lane
                code.store(scaled(code.load(place)), place)

    def _fetch_rows(self, head: Index, first: Index, done: Index, at: Index) -> None:
        """Ask for the tile's results and the next tile's queries, a row for each few keys."""
        code, kernel, count = self.code, self.kernel, ceil_div(self.mr, _KEYS_OF_A_FETCH)
        start = code.divide(done + at, self.mr) * count
        with code.loop("row", first + start, first + code.minimum(start + count, self.nr)) as row:
            later = kernel.row(QUERY, *self._owner(head, row + self.nr * kernel.grid[1]))
            code.prefetch(later, level=2, count=self.operation.depth)
            result = kernel.result_row(*self._owner(head, row))
            code.prefetch(result, level=2, count=self.operation.value_depth)

    def _score(
        self, head: Index, block: Range, lanes: range, peaks: Values, fetch: Callable[[Index], None]
    ) -> Values:
        """Store the block's scores, and raise `peaks` to them. The last key fills the last tile."""
        code, places = self.code, list(product(range(self.mr), enumerate(lanes)))
        start, count = block[0], block[1] - block[0]

        def tile(at: Index, peaks: Values) -> Values:
            fetch(at)
            keys = (start + code.minimum(at + row, count - 1) for row in range(self.mr))
            rows, peaks = [self._row(KEY, head, key) for key in keys], list(peaks)
            totals = self.micro.accumulate(
                (0, self.operation.depth // self.micro.depth),
                lambda k: [row + k * self.micro.depth for row in rows],
                lambda k: [code.load(self.queries + k * self.nr + lane) for lane in lanes],
                [code.zeros()] * len(places),
                self.kr,
            )
            for total, (row, (number, lane)) in zip(totals, places, strict=True):
                score = evaluate(code, self.epilogue, [total], "f32", code.lanes, fast_ops(code))
                code.store(score, self.scores + (at + row) * self.nr + lane)
                peaks[number] = bounded(code, peaks[number], "olt", score)
            return peaks

        return code.carry("key", (0, count, self.mr), peaks, code.register, tile)

    def _hide(self, start: Index, count: Index, lanes: range, peaks: Values) -> Values:
        """Hide the keys that a lane does not see, and raise `peaks` to the others."""
        code, kind = self.code, self.code.type_of("i32")

        def one_key(at: Index, peaks: Values) -> Values:
            key, raised = code.spread_index(start + at), []
            for lane, peak in zip(lanes, peaks, strict=True):
                place = self.scores + at * self.nr + lane
                score = code.load(place)
                for side, predicate in enumerate(("sge", "slt")):
                    end = code.load(self.ends + side * self.nr + lane)
                    is_seen = code.value("seen", f"arith.cmpi {predicate}, {key}, {end} : {kind}")
                    score = code.select(is_seen, score, minus_infinity(code))
                code.store(score, place)
                raised.append(bounded(code, peak, "olt", score))
            return raised

        return code.carry("key", (0, count, 1), peaks, code.register, one_key)

    def _exponentiate(self, count: Index, lanes: range, peaks: Values) -> Values:
        """Replace the scores by their weights, in words, and return the sums of those."""
        code, micro = self.code, self.micro
        for past, lane in product(range(micro.depth - 1), lanes):
            code.store(minus_infinity(code), self.scores + (count + past) * self.nr + lane)

        def one_word(word: Index, sums: Values) -> Values:
            added = []
            for lane, peak, total in zip(lanes, peaks, sums, strict=True):
                keys = (word * micro.depth + step for step in range(micro.depth))
                scores = [code.load(self.scores + key * self.nr + lane) for key in keys]
                powers = [self.exp2(code.op("arith.subf", each, peak)) for each in scores]
                weights = [code.convert(each, "f32", micro.rhs) for each in powers]
                code.store(
                    micro.interleaved(weights, micro.rhs), self.scores + word * self.nr + lane
                )
                added.append(reduce(code.add, powers, total))
            return added

        words, zeros = code.ceil_divide(count, micro.depth), [code.zeros()] * len(lanes)
        return code.carry("key", (0, words, 1), zeros, code.register, one_word)

    def _add_values(self, head: Index, keys: Range, lanes: range, first: Index, count: int) -> None:
        code, depth, places = self.code, self.micro.depth, list(product(range(count), lanes))

        def values(word: Index) -> list[Buffer]:
            row = self._row(VALUE, head, keys[0] + word * depth)
            return [row + (first + column) * depth for column in range(count)]

        totals = self.micro.accumulate(
            (0, code.ceil_divide(keys[1] - keys[0], depth)),
            values,
            lambda at: [code.load(self.scores + at * self.nr + lane) for lane in lanes],
            [code.zeros()] * len(places),
            self.kr,
        )
        factors = {lane: code.load(self.factors + lane) for lane in lanes}
        for total, (column, lane) in zip(totals, places, strict=True):
            place = self.totals + (first + column) * self.nr + lane
            code.store(code.multiply_add(code.load(place), factors[lane], total), place)

    def _store(self, head: Index, first: Index, height: Index) -> None:
        code, lanes, nr = self.code, self.code.lanes, self.nr
        floats = Fma(self.micro.target, "")  # The results are not words.
        floats.code = code
        with code.loop("column", 0, self.operation.value_depth, lanes) as column:
            lines = [self.totals + (column + each) * nr for each in range(lanes)]
            transpose_lines(floats, lines, nr, (0, height), self.staged + column, self.stride)
        with code.loop("row", 0, height) as row:
            to = self.kernel.result_row(*self._owner(head, first + row))
            for at, valid in code.split(self.operation.value_depth):
                code.store(code.load(self.staged + row * self.stride + at), to + at, valid)


def _in_base_two(epilogue: Epilogue) -> Epilogue:
    """Divide the scores of an epilogue without operands by ln 2, within a last scaling if any."""
    steps, value, factor = epilogue.steps, len(epilogue.steps), 1 / log(2)
    if steps and steps[-1].op == "arith.mulf":
        for scaled, number in (steps[-1].arguments, steps[-1].arguments[::-1]):
            if number and (step := steps[number - 1]).op == CONSTANT and "x" not in step.attribute:
                value, factor = scaled, float(step.attribute) / log(2)
    scaling = (
        Step(CONSTANT, (), "f32", f"{factor:.9e}"),
        Step("arith.mulf", (value, len(steps) + 1), "f32"),
    )
    return Epilogue(steps=(*steps, *scaling))
