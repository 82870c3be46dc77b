"""Attention as a part that can be narrowed: its queries, keys and values are rounded to bf16."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from iree.compiler import ir

from ...core.errors import ProfilerError
from ...core.target import Target
from ...emitters.epilogue import converted
from ...generators.configs import ranked_candidates
from ...operations.attention import Attention
from ..graph.expressions import UnreadableError
from ..graph.graph import Graph
from ..graph.ir import Op, Value, name_of_producer, node_names, producer
from ..matching.matchers.attention import attention_matches, may_attend
from ..rewriting.editor import Editor

# Keys that come from these are a cache, which would be rounded whole at every step.
_CACHES = ("", "tensor.concat", "tensor.insert_slice")


@dataclass(frozen=True)
class Attending:
    operation: Attention
    sources: tuple[Value, ...]
    ops: Sequence[Op]
    """These lead from the sources to the result, in program order."""
    start: Op
    """Its match begins at this op."""

    @property
    def op(self) -> Op:
        return self.ops[-1]

    @property
    def name(self) -> str:
        return f"{self.operation.kind}_{self.operation.heads}x{self.operation.depth}"

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(node_names(self.start.location))

    def has_bf16_kernel(self, target: Target) -> bool:
        return bool(ranked_candidates(replace(self.operation, element="bf16").canonical(), target))

    def copy_in_bf16(self, editor: Editor, before: Op) -> Value:
        """Add a copy of its ops that reads rounded sources. They get the location of `before`."""
        moved = {
            source: editor.emit(
                lambda f, x: converted(f, converted(f, x, "bf16"), "f32"),
                [editor.typed(source, before)],
                before,
            )
            for source in self.sources
        }
        for source, rounded in moved.items():
            moved[source] = editor.cast(rounded, source.type, before)
        for op in self.ops:
            twin = op.clone(ir.InsertionPoint(before)).operation
            twin.location = before.location
            for place, value in enumerate(op.operands):
                twin.operands[place] = moved.get(value, value)
            moved |= zip(op.results, twin.results, strict=True)
            editor.graph.learn(twin)
        return moved[self.op.result]


def attending_at(graph: Graph, op: Op) -> Attending | None:
    if not len(op.results) or not may_attend(graph, op):
        return None
    with suppress(UnreadableError, ProfilerError):
        for match in attention_matches(graph, op, ()):
            operation, views = match.operation, match.operands[:3]
            if not isinstance(operation, Attention) or operation.element != "f32":
                return None
            if name_of_producer(graph.origins(views[1])[-1].base) in _CACHES:
                return None
            sources = tuple(dict.fromkeys(view.base for view in views))
            return Attending(operation, sources, _between(graph, sources, match.result), op)
    return None


def _between(graph: Graph, sources: Sequence[Value], result: Value) -> list[Op]:
    """List the ops that the result needs and that follow from the sources."""
    first = min(graph.places[op] if (op := producer(each)) else 0 for each in sources)
    needed, waiting = set[Op](), [result]
    while waiting:
        op = None if (value := waiting.pop()) in sources else producer(value)
        if op and op not in needed and graph.places[op] >= first:
            needed.add(op)
            waiting += op.operands
    reached, ops = set(sources), []
    for op in sorted(needed, key=graph.places.__getitem__):
        if not reached.isdisjoint(op.operands) and op.name != "tensor.dim":
            reached.update(op.results)
            ops.append(op)
    return ops
