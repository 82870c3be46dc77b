"""What all forms of the attention kernel share."""

from collections.abc import Callable, Sequence
from functools import partial

from ....core.arithmetic import ceil_div
from ....core.elements import BYTES
from ....core.sizes import Size, count_of, highest
from ....core.target import Target
from ....emitters.activations import bounded, exp_of_negative, fast_ops, larger, minus_infinity
from ....emitters.builder import Index
from ....emitters.epilogue import Operands, evaluate
from ....emitters.layouts import Layout
from ....emitters.loops import Range, Values
from ....emitters.vectors import Buffer
from ....operations.attention import MASKED_BELOW, Attention
from ...config import Dispatch
from ..loop_kernel import LoopKernel
from ..microkernels.base import MicroKernel
from ..sharing import Axis, Sharing

LOWEST_FINITE = -3.4028234e38
QUERY, KEY, VALUE = range(3)
_SHORTEST_SLICE = 64
_BYTES_AHEAD = 2048
_KEYS_WORTH_SCANNING = 256
_LARGE_PRODUCT = 1e4
# Packing the keys and values takes as long as this many queries do.
_QUERIES_OF_PACKING = 12


def attention_sharing(dispatch: Dispatch[Attention], target: Target, tile: int) -> Sharing:
    """Workgroups that share the queries, in tiles, each pack the keys. A few queries are shared by
    key heads or along the keys, whatever the grid, so it is made for the most queries."""
    operation, config = dispatch.operation, dispatch.config
    heads = Axis("gb", operation.size("batch") * operation.key_heads)
    if config["split"] and operation.queries <= config["few"]:
        heads = Axis("gb", heads.size * ceil_div(operation.keys, _SHORTEST_SLICE))
    packing = _QUERIES_OF_PACKING / (operation.queries * operation.group)
    work = operation.flops / 2 * (1 + packing)
    return Sharing(target, work, heads, Axis("gm", operation.queries, tile, packing))


class AttentionKernel(LoopKernel):
    def __init__(
        self,
        micro: MicroKernel,
        dispatch: Dispatch[Attention],
        sharing: Sharing,
        given: Operands,
        result_count: Size,
    ) -> None:
        self.micro, self.operation = micro, dispatch.operation
        super().__init__(micro.code, dispatch.config, sharing, given, (1, 1, result_count), "f32")
        operation, self.workgroups = self.operation, count_of(self.grid)
        self.queries, self.keys = operation.size("queries"), operation.size("keys")
        self.known = (self.keys,)  # A cache in place is longer than its keys.
        self.key_heads = operation.size("batch") * operation.key_heads
        self.layouts = self._layouts()
        self.result_layout = operation.by_head(operation.outputs[0])

    def _layouts(self) -> list[Layout]:
        operation, given = self.operation, self.given
        declared = enumerate([*operation.inputs, *operation.fused_inputs(given.epilogue)])
        return [given.layouts.get(place) or operation.by_head(each) for place, each in declared]

    def _offset(self, layout: Layout, head: Index, position: Index) -> Index:
        return sum(map(self.code.offset, layout.axes, (head, position)), layout.offset)

    def row(self, operand: int, head: Index, position: Index) -> Buffer:
        """Return the address of one head's query, key, value or row of a mask."""
        buffer = [*self.inputs[: len(self.operation.inputs)], *self.fused][operand]
        return buffer + self._offset(self.layouts[operand], head, position)

    def prefetch_later(self, operand: int, row: Buffer) -> None:
        """Ask for a key or a value that comes some way after this one."""
        (_, along, _), length = self.layouts[operand].axes, highest(self.layouts[operand].shape[2])
        if len(along) == 1:
            ahead = ceil_div(_BYTES_AHEAD, length * BYTES[row.element])
            self.code.prefetch(row + ahead * along[0][1], level=1, count=length)

    def result_row(self, head: Index, query: Index) -> Buffer:
        return self.result + self._offset(self.result_layout, head, query)

    def floats(self, source: Buffer, valid: int) -> str:
        return self.code.convert(self.code.load(source, valid), source.element, "f32")

    def stage_query(self, head: Index, query: Index, to: Buffer) -> None:
        """Copy a query as it is multiplied."""
        row = self.row(QUERY, head, query)
        for at, valid in self.code.split(self.operation.depth):
            self.code.store(self.floats(row + at, valid), to + at, valid)

    def seen_keys(self, head: Index, query: Index) -> Range:
        """Neither end of the range falls from one query to the next."""
        return 0, self.visible_keys(query)

    def settled_keys(self, head: Index) -> Index:
        """Count the keys that are there before `append` is called."""
        return self.keys

    def append(self, head: Index, queries: Range) -> None:
        """Store the keys and values that come with these queries, where there are any."""

    def append_all(self) -> None:
        with self.code.loop("key_head", 0, self.key_heads) as key_head:
            self.append(key_head * self.operation.group, self.share(self.queries))

    def visible_keys(self, query: Index) -> Index:
        if not self.operation.is_causal:
            return self.keys
        return self.code.maximum(self.keys - self.queries + query + 1, 0)

    @property
    def scans_mask(self) -> bool:
        """A mask that differs among the queries may hide each one's last keys, as a causal one."""
        masks, operation = self.layouts[VALUE + 1 :], self.operation
        is_square = any(each.varies_along(1) and each.varies_along(2) for each in masks)
        return is_square and not operation.is_causal and operation.keys >= _KEYS_WORTH_SCANNING

    def keys_before_masked_end(self, head: Index, query: Index) -> Index:
        """Count the keys without the last vectors of them that have no weight, whatever their
        products are. A query whose keys are all masked keeps them, since they then weigh alike."""
        code, lanes = self.code, self.code.lanes
        is_long = code.minimum(code.divide(self.keys, _KEYS_WORTH_SCANNING), 1)

        def is_masked(vector: Index) -> str:
            first = code.minimum(vector * lanes, self.keys - lanes)
            ends = (code.repeated(sign * _LARGE_PRODUCT) for sign in (1, -1))
            scores = larger(code, *(self._score(each, head, query, first, None) for each in ends))
            below = f"arith.cmpf olt, {scores}, {code.repeated(MASKED_BELOW)} : {code.register}"
            flags = f"{code.value('masked', below)} : {code.type_of('i1')} into i1"
            return code.value("masked", f"vector.reduction <and>, {flags}")

        kept = code.count_down(is_long * code.ceil_divide(self.keys, lanes), is_masked)
        has_any = code.minimum(kept, 1)
        return code.minimum(kept * lanes + (1 - has_any) * self.keys, self.keys)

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

    def divider(self, total: str) -> Callable[[str], str]:
        """Return a function that divides weighted values by the sums of their weights."""
        code, zeros = self.code, self.code.zeros()
        inverse = code.op("arith.divf", code.repeated(1), total)
        is_seen = code.value("seen", f"arith.cmpf une, {total}, {zeros} : {code.register}")

        def divide(vector: str) -> str:
            scaled = code.op("arith.mulf", vector, inverse)
            return code.select(is_seen, scaled, zeros) if self.operation.is_safe else scaled

        return divide

    def store_state(self, head: Index, query: Index, state: Buffer) -> None:
        """Store a query's result. Its state is a vector for its maximum, one for the sums of its
        weights by lane, and its weighted values."""
        code, to = self.code, self.result_row(head, query)
        divide = self.divider(code.reduce_lanes(code.load(state + code.lanes), code.add))
        for at, valid in code.split(self.operation.value_depth):
            code.store(divide(code.load(state + 2 * code.lanes + at)), to + at, valid)
