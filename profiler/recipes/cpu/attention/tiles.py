"""The form of the `flash` kernel for many queries.

for each key head, for each block of kc keys:
    pack those keys into panels of nr, and their values
    for each head of the group, for each tile of mr queries:
        score the block, and rescale the running sums by its softmax
        add the weighted values to the result
divide each row by its sum
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import reduce
from itertools import product

from ....core.arithmetic import round_up
from ....emitters.activations import exp_of_negative
from ....emitters.builder import Index
from ....emitters.loops import Range
from ....emitters.vectors import Buffer
from ..gemm.workgroup import K_GRANULE
from ..sources.packing import transpose_lines
from .kernel import KEY, LOWEST_FINITE, QUERY, VALUE, AttentionKernel


class QueryTiles:
    def __init__(self, kernel: AttentionKernel) -> None:
        self.kernel, self.code, self.micro = kernel, kernel.code, kernel.micro
        self.operation, lanes = kernel.operation, kernel.code.lanes
        self.mr, self.nr, self.kr, self.kc = (kernel.config[k] for k in ("mr", "nr", "kr", "kc"))
        self.key_words = round_up(self.operation.depth // self.micro.depth, K_GRANULE)
        self.value_width = round_up(self.operation.value_depth, lanes)
        self.keys = kernel.scratch(self.kc * self.key_words)
        self.values = kernel.scratch(self.kc // self.micro.depth * self.value_width)
        self.score_stride = self.kc + 16
        self.scores = kernel.scratch(self.mr * self.score_stride)
        self.weights = self.scores
        if self.micro.lhs != "f32":
            self.weights = kernel.scratch(self.mr * self.score_stride, self.micro.lhs)
        self.factors = kernel.scratch(self.mr * lanes)
        # Each query of a group has a vector for its maximum, one for its sums, and its values.
        self.state_width = 2 * lanes + self.value_width
        rows = (kernel.queries + self.mr) * self.operation.group
        self.states = kernel.scratch(rows * self.state_width)
        self.ends = kernel.scratch(rows, "i32") if kernel.scans_mask else None

    def _state(self, member: Index, query: Index) -> Buffer:
        return self.states + self._row(member, query) * self.state_width

    def _row(self, member: Index, query: Index) -> Index:
        return member * (self.kernel.queries + self.mr) + query

    def emit(self) -> None:
        code, kernel, group, lanes = self.code, self.kernel, self.operation.group, self.code.lanes
        with code.loop("key_head", *kernel.share(kernel.key_heads, 0)) as key_head:
            with self._each_query() as (member, query):
                for lane in range(0, self.state_width, lanes):
                    start = code.repeated(0 if lane else LOWEST_FINITE)
                    code.store(start, self._state(member, query) + lane)
                if self.ends:
                    end = kernel.keys_before_masked_end(key_head * group + member, query)
                    code.store(code.spread_index(end), self.ends + self._row(member, query), 1)
            with code.blocks("kc", 0, kernel.keys, self.kc) as block:
                self._pack(key_head * group, block[0], block[1] - block[0])
                with self._each_tile() as (member, first):
                    self._tile(key_head * group + member, member, first, block)
            with self._each_query() as (member, query):
                kernel.store_state(key_head * group + member, query, self._state(member, query))

    @contextmanager
    def _each_tile(self) -> Iterator[tuple[Index, Index]]:
        """Yield a member of the group and a tile's first query. Workgroups take the tiles in turn,
        because under a causal mask later ones have more work."""
        code, place, count = self.code, self.kernel.place[1], self.kernel.grid[1]
        tiles = code.ceil_divide(self.kernel.queries, self.mr)
        turns, group = code.divide(tiles + count - 1 - place, count), self.operation.group
        with code.loop("member", 0, group) as member, code.loop("tile", 0, turns) as turn:
            yield member, (turn * count + place) * self.mr

    @contextmanager
    def _each_query(self) -> Iterator[tuple[Index, Index]]:
        with self._each_tile() as (member, first):
            stop = self.code.minimum(first + self.mr, self.kernel.queries)
            with self.code.loop("query", first, stop) as query:
                yield member, query

    def _pack(self, head: Index, first: Index, count: Index) -> None:
        """Keys become [panel, depth, key], padded with the last; values [panel, key, column]."""
        code, row, nr = self.code, self.kernel.row, self.nr
        with code.loop("key", 0, code.ceil_divide(count, nr) * nr, code.lanes) as key:
            places = (first + code.minimum(key + lane, count - 1) for lane in range(code.lanes))
            keys = [row(KEY, head, at) for at in places]
            panel, lane = code.digits(key, [self.kc // nr, nr])
            to = self.keys + panel * (self.key_words * nr) + lane
            transpose_lines(self.micro, keys, self.operation.depth, (0, self.key_words), to, nr)
        depth = self.micro.depth
        with code.loop("key", 0, code.ceil_divide(count, depth)) as word:
            # A last, odd key is repeated, and gets a weight of 0.
            later = (code.minimum(word * depth + step, count - 1) for step in range(1, depth))
            values = [row(VALUE, head, first + key) for key in (word * depth, *later)]
            for at, valid in code.split(self.operation.value_depth):
                words = self.micro.words_across([each + at for each in values], valid)
                code.store(words, self._packed_value(word, at))

    def _packed_value(self, word: Index, column: int) -> Buffer:
        first = column // self.nr * self.nr
        width = min(self.nr, self.value_width - first)
        return self.values + first * (self.kc // self.micro.depth) + word * width + (column - first)

    def _tile(self, head: Index, member: Index, first_query: Index, block: Range) -> None:
        """Rows past the last query repeat its products, and their results are never read."""
        code, kernel, mr, (first, stop) = self.code, self.kernel, self.mr, block
        is_whole = isinstance(kernel.queries, int) and kernel.queries % mr == 0
        height = mr if is_whole else code.minimum(kernel.queries - first_query, mr)
        rows = [code.minimum(row, height - 1) for row in range(mr)]

        def visible_in_block(query: Index) -> Index:
            if not self.operation.is_causal:
                return count
            return code.maximum(code.minimum(kernel.visible_keys(query), stop) - first, 0)

        count = stop - first
        if self.ends:
            own = self.ends + self._row(member, first_query)
            end = reduce(code.maximum, (code.load_index(own + row) for row in rows))
            count = code.minimum(end, stop) - first
        count = visible_in_block(first_query + height - 1)
        with code.when(0, count) if self.operation.is_causal or self.ends else nullcontext():
            self._score([kernel.row(QUERY, head, first_query + row) for row in rows], count)
            with code.loop("row", 0, height) as row:
                query, scores = first_query + row, self.scores + row * self.score_stride
                state = self._state(member, query)
                before, visible = code.load(state), visible_in_block(query)
                peak, sums = kernel.softmax(scores, (head, query, first), visible, count, before)
                factor = exp_of_negative(code, code.op("arith.subf", before, peak))
                code.store(peak, state)
                self._rescale_and_add(state + code.lanes, factor, sums)
                code.store(factor, self.factors + row * code.lanes)
                if self.weights != self.scores:
                    with code.loop("key", 0, count, code.lanes) as key:
                        rounded = code.convert(code.load(scores + key), "f32", self.micro.lhs)
                        code.store(rounded, self.weights + row * self.score_stride + key)
            for column in range(0, self.value_width, self.nr):
                self._add_values(self._state(member, first_query) + 2 * code.lanes, column, count)

    def _rescale_and_add(self, total: Buffer, factor: str, term: str) -> None:
        self.code.store(self.code.multiply_add(self.code.load(total), factor, term), total)

    def _score(self, queries: list[Buffer], count: Index) -> None:
        code, columns = self.code, range(0, self.nr, self.code.lanes)
        places = list(product(range(self.mr), columns))
        with code.loop("key", 0, count, self.nr) as key:
            panel = self.keys + key * self.key_words
            totals = self.micro.accumulate(
                (0, self.operation.depth // self.micro.depth),
                lambda k: [query + k * self.micro.depth for query in queries],
                lambda k: [code.load(panel + k * self.nr + lane) for lane in columns],
                [code.zeros()] * len(places),
                self.kr,
            )
            for total, (row, lane) in zip(totals, places, strict=True):
                code.store(total, self.scores + key + row * self.score_stride + lane)

    def _add_values(self, results: Buffer, first: int, count: Index) -> None:
        code, depth = self.code, self.micro.depth
        rows = [self.weights + row * self.score_stride for row in range(self.mr)]
        columns = range(first, min(first + self.nr, self.value_width), code.lanes)
        places = list(product(range(self.mr), columns))
        totals = self.micro.accumulate(
            (0, code.ceil_divide(count, depth)),
            lambda word: [row + word * depth for row in rows],
            lambda word: [code.load(self._packed_value(word, lane)) for lane in columns],
            [code.zeros()] * len(places),
            self.kr,
        )
        for total, (row, lane) in zip(totals, places, strict=True):
            factor = code.load(self.factors + row * code.lanes)
            self._rescale_and_add(results + row * self.state_width + lane, factor, total)
