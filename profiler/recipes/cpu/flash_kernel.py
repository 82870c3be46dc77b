"""The loops of the `flash` recipe."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import product
from math import prod

from ...core.arithmetic import round_up
from ...core.sizes import count_of
from ...core.target import Target
from ...emitters.activations import (
    apply,
    bounded,
    exp_of_negative,
    fast_ops,
    minus_infinity,
    number,
)
from ...emitters.builder import Index
from ...emitters.epilogue import Operands, evaluate
from ...emitters.layouts import Layout
from ...emitters.loops import Values
from ...emitters.vectors import Buffer, Vectors
from ...emitters.words import K_GRANULE
from ...operations.attention import Attention
from ..config import Dispatch
from .loop_kernel import LoopKernel

_LOWEST_FINITE = -3.4028234e38


class Heads:
    def __init__(self, dispatch: Dispatch[Attention], target: Target, given: Operands) -> None:
        self.operation = operation = dispatch.operation
        self.config, self.code = dispatch.config, Vectors("f32", target.vector_bytes)
        self.queries, self.keys = operation.size("queries"), operation.size("keys")
        self.key_heads = operation.size("batch") * operation.key_heads
        declared = [*operation.inputs, *operation.fused_inputs(given.epilogue)]
        self.layouts = [
            given.layouts.get(i) or operation.by_head(each) for i, each in enumerate(declared)
        ]
        self.result_layout = operation.by_head(operation.outputs[0])
        sizes = (1, 1, count_of(operation.outputs[0].shape))
        self.kernel = LoopKernel(
            self.code, given, sizes, "f32", [self.config["gb"], self.config["gm"]]
        )
        self.value_width = round_up(operation.value_depth, self.code.lanes)

    def _row(self, layout: Layout, head: Index, position: Index) -> Index:
        offsets = map(self.code.offset, layout.axes, (head, position))
        return sum(offsets, layout.offset)

    def _load(self, buffer: Buffer, at: Index) -> str:
        return self.code.load(buffer, at, self.code.lanes, self.code.lanes)

    def _store(self, vector: str, buffer: Buffer, at: Index) -> None:
        self.code.store(vector, buffer, at, self.code.lanes, self.code.lanes)

    def _visible(self, query: Index) -> Index:
        """How many keys a query sees."""
        if not self.operation.is_causal:
            return self.keys
        return self.code.maximum(self.keys - self.queries + query + 1, 0)

    def _score(
        self, product: str, head: Index, query: Index, key: Index, valid: Index | None
    ) -> str:
        """The epilogue of a vector of keys. Lanes past the `valid` first are hidden."""
        code, kernel, values = self.code, self.kernel, [product]
        mask = None if valid is None else code.first_lanes(valid)
        for buffer, own, layout in zip(
            kernel.fused, kernel.epilogue.operands, self.layouts[3:], strict=True
        ):
            at = self._row(layout, head, query)
            if not layout.varies_along(2):
                values.append(code.operand(buffer, own.element, at, None))
            else:
                values.append(code.operand(buffer, own.element, at + key, code.lanes, mask))
        score = evaluate(code, kernel.epilogue, values, "f32", code.lanes, fast_ops(code))
        return code.select(mask, score, minus_infinity(code)) if mask else score

    def _softmax(
        self,
        scores: tuple[Buffer, Index],
        place: tuple[Index, Index, Index],
        counts: tuple[Index, Index],
        peak: str,
    ) -> tuple[str, str]:
        """Turn a row's products into powers: the visible ones, then zeros up to the second count.

        Returns the new peak, and the powers' sums by lane.
        """
        code, lanes, (buffer, start), (head, query, first) = (
            self.code,
            self.code.lanes,
            scores,
            place,
        )
        visible, count = counts
        whole = code.divide(visible, lanes) * lanes

        def score(at: Index, peaks: Values, is_partial: bool = False) -> Values:
            valid = visible - at if is_partial else None
            vector = self._score(self._load(buffer, start + at), head, query, first + at, valid)
            self._store(vector, buffer, start + at)
            return [bounded(code, peaks[0], "olt", vector)]

        def power(at: Index, sums: Values) -> Values:
            powers = exp_of_negative(
                code, apply(code, "arith.subf", self._load(buffer, start + at), peak)
            )
            self._store(powers, buffer, start + at)
            return [code.add(sums[0], powers)]

        peaks = code.carry("key", (0, whole, lanes), [peak], code.register, score)
        peaks = code.carry(
            "key", (whole, count, lanes), peaks, code.register, partial(score, is_partial=True)
        )
        peak = code.across(peaks[0], lambda left, right: bounded(code, left, "olt", right))
        return peak, code.carry(
            "key", (0, count, lanes), [code.zeros(lanes, "f32")], code.register, power
        )[0]

    def _normalized(self, sums: str) -> Callable[[str], str]:
        code = self.code
        total = code.across(sums, code.add)
        inverse, zeros = (
            apply(code, "arith.divf", number(code, 1), total),
            code.zeros(code.lanes, "f32"),
        )
        is_seen = code.value("seen", f"arith.cmpf ogt, {total}, {zeros} : {code.register}")

        def normalize(vector: str) -> str:
            scaled = apply(code, "arith.mulf", vector, inverse)
            return code.select(is_seen, scaled, zeros) if self.operation.is_safe else scaled

        return normalize

    def one_query_at_a_time(self) -> None:
        code, kernel, operation, lanes = self.code, self.kernel, self.operation, self.code.lanes
        scores = kernel.scratch(self.keys + 2 * lanes)
        heads = code.share(self.key_heads * operation.group, prod(kernel.grid), kernel.number)
        with code.loop("head", *heads) as head, code.loop("query", 0, self.queries) as query:
            visible, row = self._visible(query), self._row(self.layouts[0], head, query)
            with code.loop("key", 0, visible, lanes) as key:
                places = (code.minimum(key + lane, self.keys - 1) for lane in range(lanes))
                products = [self._dot(row, self._row(self.layouts[1], head, at)) for at in places]
                self._store(code.sums_of(products), scores[0], scores[1] + key)
            _, sums = self._softmax(
                scores, (head, query, 0), (visible, visible), number(code, _LOWEST_FINITE)
            )
            normalize, to = self._normalized(sums), self._row(self.result_layout, head, query)
            for first in range(0, operation.value_depth, 8 * lanes):
                vectors = [
                    (first + at, valid)
                    for at, valid in kernel.vectors(min(8 * lanes, operation.value_depth - first))
                ]
                totals = self._weighted_values(scores, head, visible, vectors)
                for total, (at, valid) in zip(totals, vectors, strict=True):
                    code.store(normalize(total), kernel.result, to + at, valid, lanes)

    def _dot(self, query: Index, key: Index) -> str:
        code, total = self.code, self.code.zeros(self.code.lanes, "f32")
        for lane, valid in self.kernel.vectors(self.operation.depth):
            pairs = zip(self.kernel.inputs, (query, key), strict=False)
            left, right = (code.load(buffer, at + lane, valid, code.lanes) for buffer, at in pairs)
            total = code.multiply_add(left, right, total)
        return total

    def _weighted_values(
        self,
        scores: tuple[Buffer, Index],
        head: Index,
        count: Index,
        vectors: list[tuple[int, int]],
    ) -> Values:
        code, start = self.code, self._row(self.layouts[2], head, 0)

        def step(key: Index, sums: Values) -> Values:
            row = start + code.offset(self.layouts[2].axes[1], key)
            values = [
                code.load(self.kernel.inputs[2], row + at, valid, code.lanes)
                for at, valid in vectors
            ]
            return code.multiply_tile(
                lambda _: code.splat(scores[0], scores[1] + key), values, sums
            )

        return code.along_k((0, count), 1, [code.zeros(code.lanes, "f32")] * len(vectors), step)

    def in_tiles(self) -> None:
        code, kernel, operation, lanes = self.code, self.kernel, self.operation, self.code.lanes
        mr, kc, group = self.config["mr"], self.config["kc"], operation.group
        self.packed_keys = kernel.scratch(kc * round_up(operation.depth, K_GRANULE))
        self.packed_values = kernel.scratch(kc * self.value_width)
        self.score_stride = kc + 16
        self.scores, self.factors = (
            kernel.scratch(mr * self.score_stride),
            kernel.scratch(mr * lanes),
        )
        # For each query of a group: its peak, its sums of powers, and its weighted values.
        self.state_width = 2 * lanes + self.value_width
        self.state = kernel.scratch((self.queries + mr) * (group * self.state_width))
        tiles = kernel.share(code.ceil_divide(self.queries, mr), 1)
        rows = tiles[0] * mr, code.minimum(tiles[1] * mr, self.queries)
        with code.loop("key_head", *kernel.share(self.key_heads, 0)) as key_head:
            with code.loop("member", 0, group) as member, code.loop("query", *rows) as query:
                at = self._state_at(member, query)
                for lane in range(0, self.state_width, lanes):
                    self._store(
                        number(code, 0 if lane else _LOWEST_FINITE), self.state[0], at + lane
                    )
            with code.blocks("kc", 0, self.keys, kc) as (first, stop):
                self._pack(key_head * group, first, stop - first)
                with code.loop("member", 0, group) as member, code.loop("tile", *tiles) as tile:
                    self._tile(key_head * group + member, member, tile * mr, (first, stop))
            with code.loop("member", 0, group) as member, code.loop("query", *rows) as query:
                at, to = (
                    self._state_at(member, query),
                    self._row(self.result_layout, key_head * group + member, query),
                )
                normalize = self._normalized(self._load(self.state[0], at + lanes))
                for lane, valid in kernel.vectors(operation.value_depth):
                    total = self._load(self.state[0], at + 2 * lanes + lane)
                    code.store(normalize(total), kernel.result, to + lane, valid, lanes)

    def _state_at(self, member: Index, query: Index) -> Index:
        return (
            self.state[1] + (member * (self.queries + self.config["mr"]) + query) * self.state_width
        )

    def _pack(self, head: Index, first: Index, count: Index) -> None:
        """Keys become [panel, depth, key], past their end the last again. Values become
        [panel, key, column]."""
        code, kernel, operation, nr, lanes = (
            self.code,
            self.kernel,
            self.operation,
            self.config["nr"],
            self.code.lanes,
        )
        (keys, key_start), values = self.packed_keys, self.packed_values[0]
        depth, side = round_up(operation.depth, K_GRANULE), K_GRANULE
        with code.loop("key", 0, code.ceil_divide(count, nr) * nr, lanes) as key:
            places = (first + code.minimum(key + lane, count - 1) for lane in range(lanes))
            rows = [self._row(self.layouts[1], head, at) for at in places]
            panel = code.divide(key, nr)
            to = key_start + panel * (depth * nr) + key - panel * nr
            with code.loop("k", 0, depth, side) as k:

                def transpose(valid: int, k: Index = k) -> None:
                    parts = [code.load(kernel.inputs[1], row + k, valid, side) for row in rows]
                    joined = [code.concatenate(parts[line::side], side) for line in range(side)]
                    for step, vector in enumerate(code.transpose_groups(joined)):
                        self._store(vector, keys, to + (k + step) * nr)

                code.by_size(code.divide(k, side), operation.depth, side, transpose)
        with code.loop("key", 0, count) as key:
            row = self._row(self.layouts[2], head, first + key)
            for lane, valid in kernel.vectors(operation.value_depth):
                vector = code.load(kernel.inputs[2], row + lane, valid, lanes)
                self._store(vector, values, self._value_at(key, lane))

    def _value_at(self, key: Index, column: int) -> Index:
        nr = self.config["nr"]
        first = column // nr * nr
        width = min(nr, self.value_width - first)
        return self.packed_values[1] + first * self.config["kc"] + key * width + column - first

    def _tile(
        self, head: Index, member: Index, first_query: Index, block: tuple[Index, Index]
    ) -> None:
        """Rows past the last query repeat its products, and their sums are never read."""
        code, mr, lanes, (first, stop) = self.code, self.config["mr"], self.code.lanes, block
        is_whole = isinstance(self.queries, int) and self.queries % mr == 0
        height = mr if is_whole else code.minimum(self.queries - first_query, mr)
        rows = [row if is_whole else code.minimum(row, height - 1) for row in range(mr)]

        def in_block(query: Index) -> Index:
            if not self.operation.is_causal:
                return stop - first
            return code.maximum(code.minimum(self._visible(query), stop) - first, 0)

        count = in_block(first_query + height - 1)
        with code.when(0, count) if self.operation.is_causal else nullcontext():
            self._products(
                [self._row(self.layouts[0], head, first_query + row) for row in rows], count
            )
            with code.loop("row", 0, height) as row:
                query, (state, _) = first_query + row, self.state
                at, scores = (
                    self._state_at(member, query),
                    (self.scores[0], self.scores[1] + row * self.score_stride),
                )
                before = self._load(state, at)
                peak, sums = self._softmax(
                    scores, (head, query, first), (in_block(query), count), before
                )
                factor = exp_of_negative(code, apply(code, "arith.subf", before, peak))
                self._store(peak, state, at)
                self._store(
                    code.multiply_add(self._load(state, at + lanes), factor, sums),
                    state,
                    at + lanes,
                )
                self._store(factor, self.factors[0], self.factors[1] + row * lanes)
            self._add_values(self._state_at(member, first_query) + 2 * lanes, count)

    def _products(self, queries: list[Index], count: Index) -> None:
        code, nr, depth = self.code, self.config["nr"], self.operation.depth
        (keys, key_start), (scores, start), columns = (
            self.packed_keys,
            self.scores,
            range(0, nr, code.lanes),
        )
        with code.loop("key", 0, count, nr) as key:
            panel = key_start + key * round_up(depth, K_GRANULE)

            def step(k: Index, sums: Values) -> Values:
                right = [self._load(keys, panel + k * nr + lane) for lane in columns]
                return code.multiply_tile(
                    lambda row: code.splat(self.kernel.inputs[0], queries[row] + k), right, sums
                )

            zeros = [code.zeros(code.lanes, "f32")] * (len(queries) * len(columns))
            sums = code.along_k((0, depth), self.config["kr"], zeros, step)
            for total, (row, lane) in zip(sums, product(range(len(queries)), columns), strict=True):
                self._store(total, scores, start + key + row * self.score_stride + lane)

    def _add_values(self, totals: Index, count: Index) -> None:
        code, nr, (state, _), (scores, start) = (
            self.code,
            self.config["nr"],
            self.state,
            self.scores,
        )
        for first in range(0, self.value_width, nr):
            columns = range(first, min(first + nr, self.value_width), code.lanes)

            def step(key: Index, sums: Values, columns: range = columns) -> Values:
                right = [
                    self._load(self.packed_values[0], self._value_at(key, lane)) for lane in columns
                ]
                return code.multiply_tile(
                    lambda query: code.splat(scores, start + key + query * self.score_stride),
                    right,
                    sums,
                )

            places = list(product(range(self.config["mr"]), columns))
            sums = code.along_k(
                (0, count), self.config["kr"], [code.zeros(code.lanes, "f32")] * len(places), step
            )
            for total, (row, lane) in zip(sums, places, strict=True):
                at = totals + row * self.state_width + lane
                factor = self._load(self.factors[0], self.factors[1] + row * code.lanes)
                self._store(code.multiply_add(self._load(state, at), factor, total), state, at)
