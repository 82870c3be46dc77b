"""The form of the attention kernel for a few queries, which is bound by reading keys and values.

for each key head, or each slice of its keys, and for each query:
    score the keys for all heads of the group at once
    take each head's softmax
    add up the weighted values for all heads at once
"""

from collections.abc import Callable
from functools import partial
from itertools import product

from ....core.arithmetic import even_block, round_up
from ....core.sizes import Size
from ....emitters.activations import bounded, exp_of_negative
from ....emitters.builder import Index
from ....emitters.loops import Range, Values
from ....emitters.vectors import Buffer
from ....operations.attention import Attention
from .kernel import KEY, LOWEST_FINITE, VALUE, AttentionKernel

_MOST_SLICES = 16
# Memory serves several streams faster than one, so keys are read from so many places at once.
_STREAMS = 4
# So many heads are multiplied at once. Others find a block of values still in the nearest cache.
_MOST_MEMBERS, _VALUE_BLOCK = 4, 64


def _state_width(operation: Attention, lanes: int) -> int:
    return 2 * lanes + round_up(operation.value_depth, lanes)


def count_of_partials(operation: Attention, few: int, lanes: int) -> Size:
    states = operation.size("batch") * operation.heads * min(few, operation.queries)
    return _MOST_SLICES * states * _state_width(operation, lanes)


class FewQueries:
    def __init__(self, kernel: AttentionKernel) -> None:
        self.kernel, self.code, self.operation = kernel, kernel.code, kernel.operation
        self.group, self.width = self.operation.group, _state_width(self.operation, self.code.lanes)
        self.members = even_block(self.group, _MOST_MEMBERS)

    def emit_whole(self) -> None:
        code, kernel = self.code, self.kernel
        states = kernel.scratch(self.group * self.width)
        with code.loop("key_head", *kernel.share(kernel.key_heads)) as key_head:
            head = key_head * self.group
            with code.loop("query", 0, kernel.queries) as query:
                self._attend(head, query, kernel.seen_keys(head, query), states)
                with code.loop("member", 0, self.group) as member:
                    kernel.store_state(head + member, query, states + member * self.width)

    def emit_slices(self) -> None:
        """Leave each slice's states in the result. Only the last slice has the appended keys."""
        code, kernel, slices = self.code, self.kernel, self._slices()
        with code.loop("task", *kernel.share(slices * kernel.key_heads)) as task:
            part, key_head = code.digits(task, [slices, kernel.key_heads])
            head, is_last = key_head * self.group, code.divide(part + 1, slices)
            kernel.append(head, (0, is_last * kernel.queries))
            with code.loop("query", 0, kernel.queries) as query:
                low, high = kernel.seen_keys(head, query)
                settled = code.maximum(code.minimum(high, kernel.settled_keys(head)) - low, 0)
                first, stop = code.share(settled, slices, part)
                keys = low + first, low + stop + is_last * (high - low - stop)
                self._attend(head, query, keys, kernel.result + self._partial(part, head, query))

    def emit_join(self) -> None:
        """Add up what `emit_slices` left, which is the last input, with as many workgroups."""
        code, kernel, lanes, slices = self.code, self.kernel, self.code.lanes, self._slices()
        total, columns = kernel.scratch(self.width), range(lanes, self.width, lanes)
        heads, partials = kernel.share(kernel.key_heads * self.group), kernel.inputs[-1]
        with code.loop("head", *heads) as head, code.loop("query", 0, kernel.queries) as query:

            def highest(part: Index, peak: Values) -> Values:
                own = code.load(partials + self._partial(part, head, query))
                return [bounded(code, peak[0], "olt", own)]

            def add(part: Index, sums: Values) -> Values:
                state = partials + self._partial(part, head, query)
                factor = exp_of_negative(code, code.op("arith.subf", code.load(state), peak))
                terms = [code.load(state + at) for at in columns]
                return list(map(partial(code.multiply_add, factor), terms, sums))

            parts, lowest = (0, slices, 1), code.repeated(LOWEST_FINITE)
            (peak,) = code.carry("part", parts, [lowest], code.register, highest)
            sums = code.carry("part", parts, [code.zeros()] * len(columns), code.register, add)
            for at, vector in zip(columns, sums, strict=True):
                code.store(vector, total + at)
            kernel.store_state(head, query, total)

    def _slices(self) -> Index:
        return self.code.minimum(self.kernel.workgroups, _MOST_SLICES)

    def _partial(self, part: Index, head: Index, query: Index) -> Index:
        heads = self.kernel.key_heads * self.group
        return ((part * self.kernel.queries + query) * heads + head) * self.width

    def _attend(self, head: Index, query: Index, keys: Range, states: Buffer) -> None:
        """Write the state of each head of the group that starts with `head`."""
        code, kernel, lanes, depth = self.code, self.kernel, self.code.lanes, self.operation.depth
        first, count = keys[0], code.maximum(keys[1] - keys[0], 0)
        stride = round_up(self.operation.keys, lanes) + lanes
        staged, scores = (kernel.scratch(self.group * each) for each in (depth, stride))
        with code.loop("member", 0, self.group) as member:
            kernel.stage_query(head + member, query, staged + member * depth)

        run = lanes // _STREAMS
        length = code.ceil_divide(count, lanes) * run
        streams = [number * length for number in range(_STREAMS)]

        def key_at(place: Index) -> Index:
            """The last key stands in for those past the end, which get no weight."""
            return first + code.minimum(place, count - 1)

        def score(at: Index, member: Index, members: int) -> None:
            queries = [staged + (member + each) * depth for each in range(members)]
            places = [key_at(start + at + lane) for start in streams for lane in range(run)]
            for each, products in enumerate(self._products(queries, head, places)):
                for number, start in enumerate(streams):
                    picks = range(number * run, (number + 1) * run)
                    part = code.shuffle(products, products, code.register, picks)
                    code.store(part, scores + (member + each) * stride + start + at, lanes=run)

        with code.loop("key", 0, length, run) as at:
            self._each_chunk(partial(score, at))
        with code.loop("member", 0, self.group) as member:
            row, place = scores + member * stride, (head + member, query, first)
            start = list(kernel.softmax(row, place, count, count, code.repeated(LOWEST_FINITE)))
            start += [code.zeros()] * (self.width // lanes - 2)
            for number, vector in enumerate(start):
                code.store(vector, states + member * self.width + number * lanes)

        def add(block: Range, member: Index, members: int) -> None:
            weights = [scores + (member + each) * stride for each in range(members)]
            totals = [states + (member + each) * self.width + 2 * lanes for each in range(members)]
            self._add_values(
                weights, totals, head, block, lambda at: [(s + at, key_at(s + at)) for s in streams]
            )

        with code.blocks("block", 0, length, _VALUE_BLOCK // _STREAMS) as block:
            self._each_chunk(partial(add, block))

    def _each_chunk(self, emit: Callable[[Index, int], None]) -> None:
        """Call `emit` with the first member and the count of each chunk of the group."""
        code, size = self.code, self.members
        with code.loop("member", 0, self.group, size) as first:
            code.by_size(code.divide(first, size), self.group, size, partial(emit, first))

    def _products(self, queries: list[Buffer], head: Index, keys: list[Index]) -> Values:
        """Return a vector for each query, whose lanes are its products with the keys. Halves are
        added up as soon as they are there, which keeps few registers in use."""
        code, depth = self.code, self.operation.depth
        if len(keys) > 1:
            half = len(keys) // 2
            left, right = (self._products(queries, head, own) for own in (keys[:half], keys[half:]))
            pairs = map(partial(code.paired_lanes, width=half), left, right)
            return [code.add(*pair) for pair in pairs]
        row, totals = self.kernel.row(KEY, head, keys[0]), [code.zeros()] * len(queries)
        self.kernel.prefetch_later(KEY, row)
        for at, valid in code.split(depth):
            own = [code.load(query + at, valid) for query in queries]
            times_key = partial(code.multiply_add, self.kernel.floats(row + at, valid))
            totals = list(map(times_key, own, totals))
        return totals

    def _add_values(
        self,
        weights: list[Buffer],
        totals: list[Buffer],
        head: Index,
        steps: Range,
        keys_of: Callable[[Index], list[tuple[Index, Index]]],
    ) -> None:
        """`keys_of` gives a step's key in each stream, with its place among the weights."""
        code, kernel, depth = self.code, self.kernel, self.operation.value_depth
        vectors = code.split(depth)
        most = (kernel.micro.target.vector_registers - 2) // (len(weights) + 1)
        count = even_block(len(vectors), most)

        def step(columns: list[tuple[int, int]], number: Index, sums: Values) -> Values:
            for place, key in keys_of(number):
                row = kernel.row(VALUE, head, key)
                if columns[0][0] == 0:
                    kernel.prefetch_later(VALUE, row)
                values = [kernel.floats(row + at, valid) for at, valid in columns]
                pairs = product([code.broadcast(each + place) for each in weights], values)
                sums = [
                    code.multiply_add(*pair, own) for pair, own in zip(pairs, sums, strict=True)
                ]
            return sums

        for columns in (vectors[first : first + count] for first in range(0, len(vectors), count)):
            places = [total + at for total in totals for at, _ in columns]
            sums = code.unrolled(steps, 1, [code.zeros()] * len(places), partial(step, columns))
            for place, own in zip(places, sums, strict=True):
                code.store(code.add(code.load(place), own), place)
