"""What attention over a cache adds to the kernel: lengths, turning by position, and appending."""

from ....core.sizes import highest
from ....emitters.builder import Index
from ....emitters.layouts import Layout
from ....emitters.loops import Range
from ....emitters.vectors import Buffer
from ....operations.cached_attention import CachedAttention
from .kernel import KEY, QUERY, VALUE, AttentionKernel

_NEW_KEY, _NEW_VALUE, _LENGTHS, _COSINES, _SINES = range(VALUE + 1, VALUE + 6)


class CachedKernel(AttentionKernel):
    operation: CachedAttention
    pools_scratch = True

    def _layouts(self) -> list[Layout]:
        declared = enumerate(self.operation.inputs[:_LENGTHS])
        return [self.operation.by_head(each, self.given.layouts.get(i)) for i, each in declared]

    def _length(self, head: Index) -> Index:
        code = self.code
        given = code.load_index(self.inputs[_LENGTHS] + code.divide(head, self.operation.heads))
        return code.minimum(code.maximum(given, 1), self.keys)

    def settled_keys(self, head: Index) -> Index:
        return self.code.maximum(self._length(head) - self.queries, 0)

    def seen_keys(self, head: Index, query: Index) -> Range:
        code, window, stop = self.code, self.operation.window, self.settled_keys(head) + query + 1
        first = code.maximum(stop - window, 0) if window else 0
        return first, code.minimum(stop, self._length(head))

    def stage_query(self, head: Index, query: Index, to: Buffer) -> None:
        self._turn(self.row(QUERY, head, query), self.settled_keys(head) + query, to)

    def append(self, head: Index, queries: Range) -> None:
        code, start = self.code, self.settled_keys(head)
        self.updated = self.inputs[KEY : VALUE + 1]
        with code.loop("query", queries[0], code.minimum(queries[1], self.keys)) as query:
            key, value = (self.row(cache, head, start + query) for cache in (KEY, VALUE))
            self._turn(self.row(_NEW_KEY, head, query), start + query, key)
            self._copy(self.row(_NEW_VALUE, head, query), value, 0)

    def _turn(self, row: Buffer, position: Index, to: Buffer) -> None:
        code, half = self.code, self.operation.rotated // 2
        for at, valid in code.split(half):
            place = code.minimum(position, highest(self.given.tensors[_SINES].shape[0]) - 1) * half
            cosine, sine = (
                code.load(self.inputs[t] + place + at, valid) for t in (_COSINES, _SINES)
            )
            first, second = (code.load(row + at + start, valid) for start in (0, half))
            sides = ((0, first, code.op("arith.negf", second)), (half, second, first))
            for start, own, other in sides:
                turned = code.multiply_add(own, cosine, code.op("arith.mulf", other, sine))
                code.store(code.convert(turned, "f32", to.element), to + start + at, valid)
        self._copy(row, to, 2 * half)

    def _copy(self, row: Buffer, to: Buffer, first: int) -> None:
        code = self.code
        for at, valid in code.split(self.operation.depth - first):
            vector = code.convert(code.load(row + first + at, valid), "f32", to.element)
            code.store(vector, to + first + at, valid)
