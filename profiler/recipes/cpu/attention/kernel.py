"""What both forms of the `flash` kernel share, and the form for a few queries."""

from collections.abc import Callable, Sequence
from functools import partial

from ....core.sizes import count_of
from ....core.target import Target
from ....emitters.activations import bounded, exp_of_negative, fast_ops, minus_infinity
from ....emitters.builder import Index
from ....emitters.epilogue import Operands, evaluate
from ....emitters.layouts import Layout
from ....emitters.loops import Values
from ....emitters.vectors import Buffer
from ....operations.attention import Attention
from ...config import Dispatch
from ..loop_kernel import LoopKernel
from ..microkernels.base import MicroKernel
from ..sharing import Axis, Sharing

LOWEST_FINITE = -3.4028234e38
QUERY, KEY, VALUE = range(3)
_VALUE_VECTORS = 8
# Packing the keys and values takes as long as this many queries do.
_QUERIES_OF_PACKING = 12


def attention_sharing(dispatch: Dispatch[Attention], target: Target) -> Sharing:
    """Workgroups that share the queries each pack the keys. A few queries are shared by heads,
    whatever the grid, so it is made for the most queries."""
    operation, mr = dispatch.operation, dispatch.config["mr"]
    heads = Axis("gb", operation.size("batch") * operation.key_heads)
    if operation.queries <= dispatch.config["few"]:
        heads = Axis("gb", heads.size * operation.group)
    packing = _QUERIES_OF_PACKING / (operation.queries * operation.group)
    work = operation.flops / 2 * (1 + packing)
    return Sharing(target, work, heads, Axis("gm", operation.queries, mr, packing))


class AttentionKernel(LoopKernel):
    def __init__(self, micro: MicroKernel, dispatch: Dispatch[Attention], given: Operands) -> None:
        self.micro, self.operation = micro, dispatch.operation
        operation, (result,) = self.operation, self.operation.outputs
        sharing, sizes = attention_sharing(dispatch, micro.target), (1, 1, count_of(result.shape))
        super().__init__(micro.code, dispatch.config, sharing, given, sizes, "f32")
        self.queries, self.keys = operation.size("queries"), operation.size("keys")
        self.key_heads = operation.size("batch") * operation.key_heads
        declared = enumerate([*operation.inputs, *operation.fused_inputs(given.epilogue)])
        self.layouts = [given.layouts.get(i) or operation.by_head(each) for i, each in declared]
        self.result_layout = operation.by_head(result)

    def _offset(self, layout: Layout, head: Index, position: Index) -> Index:
        return sum(map(self.code.offset, layout.axes, (head, position)), layout.offset)

    def row(self, operand: int, head: Index, position: Index) -> Buffer:
        """Return the address of one head's query, key, value or row of a mask."""
        buffer = [*self.inputs, *self.fused][operand]
        return buffer + self._offset(self.layouts[operand], head, position)

    def visible_keys(self, query: Index) -> Index:
        if not self.operation.is_causal:
            return self.keys
        return self.code.maximum(self.keys - self.queries + query + 1, 0)

    def _score(
        self, product: str, head: Index, query: Index, key: Index, valid: Index | None
    ) -> str:
        """Apply the epilogue to a vector of products, and hide the lanes past the `valid` first."""
        code, values = self.code, [product]
        mask = None if valid is None else code.first_lanes(valid)
        for operand, own in enumerate(self.epilogue.operands, VALUE + 1):
            row = self.row(operand, head, query)
            if self.layouts[operand].varies_along(2):
                values.append(code.operand(row + key, own.element, code.lanes, mask))
            else:
                values.append(code.operand(row, own.element, None))
        score = evaluate(code, self.epilogue, values, "f32", code.lanes, fast_ops(code))
        return code.select(mask, score, minus_infinity(code)) if mask else score

    def softmax(
        self, row: Buffer, place: Sequence[Index], visible: Index, count: Index, peak: str
    ) -> tuple[str, str]:
        """Replace `count` products by exp(score - peak), or by zeros past the `visible` first.

        `place` is the head, the query and the first key. This returns the running maximum, which
        starts at `peak`, and the sums of the exponentials by lane.
        """
        code, lanes, (head, query, first) = self.code, self.code.lanes, place
        whole = code.divide(visible, lanes) * lanes

        def score(at: Index, peaks: Values, is_partial: bool = False) -> Values:
            valid = visible - at if is_partial else None
            vector = self._score(code.load(row + at), head, query, first + at, valid)
            code.store(vector, row + at)
            return [bounded(code, peaks[0], "olt", vector)]

        def exponentiate(at: Index, sums: Values) -> Values:
            powers = exp_of_negative(code, code.op("arith.subf", code.load(row + at), peak))
            code.store(powers, row + at)
            return [code.add(sums[0], powers)]

        peaks = code.carry("key", (0, whole, lanes), [peak], code.register, score)
        masked = partial(score, is_partial=True)
        peaks = code.carry("key", (whole, count, lanes), peaks, code.register, masked)
        peak = code.reduce_lanes(peaks[0], lambda left, right: bounded(code, left, "olt", right))
        (sums,) = code.carry("key", (0, count, lanes), [code.zeros()], code.register, exponentiate)
        return peak, sums

    def normalizer(self, sums: str, head: Index, query: Index) -> Callable[[str, int, int], None]:
        """Return a function that divides weighted values by the sum of the weights, and stores
        them. It takes a vector, its first column and its count of columns."""
        code, zeros = self.code, self.code.zeros()
        total = code.reduce_lanes(sums, code.add)
        inverse = code.op("arith.divf", code.repeated(1), total)
        is_seen = code.value("seen", f"arith.cmpf une, {total}, {zeros} : {code.register}")
        to = self.result + self._offset(self.result_layout, head, query)

        def store(vector: str, column: int, valid: int) -> None:
            scaled = code.op("arith.mulf", vector, inverse)
            scaled = code.select(is_seen, scaled, zeros) if self.operation.is_safe else scaled
            code.store(scaled, to + column, valid)

        return store

    def one_query_at_a_time(self) -> None:
        code, lanes = self.code, self.code.lanes
        scores = self.scratch(self.keys + 2 * lanes)
        vectors = code.split(self.operation.value_depth)
        heads = self.share(self.key_heads * self.operation.group)
        with code.loop("head", *heads) as head, code.loop("query", 0, self.queries) as query:
            visible, row = self.visible_keys(query), self.row(QUERY, head, query)
            with code.loop("key", 0, visible, lanes) as key:
                places = (code.minimum(key + lane, self.keys - 1) for lane in range(lanes))
                products = [self._dot(row, self.row(KEY, head, at)) for at in places]
                code.store(code.sums_of(products), scores + key)
            lowest = code.repeated(LOWEST_FINITE)
            _, sums = self.softmax(scores, (head, query, 0), visible, visible, lowest)
            store = self.normalizer(sums, head, query)
            for first in range(0, len(vectors), _VALUE_VECTORS):
                own = vectors[first : first + _VALUE_VECTORS]
                totals = self._weighted_values(scores, head, visible, own)
                for total, vector in zip(totals, own, strict=True):
                    store(total, *vector)

    def _floats(self, source: Buffer, valid: int) -> str:
        return self.code.convert(self.code.load(source, valid), source.element, "f32")

    def _dot(self, query: Buffer, key: Buffer) -> str:
        code, total = self.code, self.code.zeros()
        for at, valid in code.split(self.operation.depth):
            left, right = (self._floats(row + at, valid) for row in (query, key))
            total = code.multiply_add(left, right, total)
        return total

    def _weighted_values(
        self, scores: Buffer, head: Index, count: Index, vectors: list[tuple[int, int]]
    ) -> Values:
        code, start = self.code, self.row(VALUE, head, 0)

        def step(key: Index, totals: Values) -> Values:
            row = start + code.offset(self.layouts[VALUE].axes[1], key)
            values = [self._floats(row + at, valid) for at, valid in vectors]
            weight = code.broadcast(scores + key)
            return list(map(partial(code.multiply_add, weight), values, totals))

        return code.unrolled((0, count), 1, [code.zeros()] * len(vectors), step)
