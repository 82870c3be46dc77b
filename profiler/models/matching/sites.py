"""The places in a model that a config can be applied to."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ...core.errors import ProfilerError, unknown
from ...operations.conv import Conv
from ..graph.affine import ATTENTION, linear_maps
from ..graph.expressions import SOFTMAX, UnreadableError
from ..graph.graph import Graph
from ..graph.ir import body_of, element_of, node_names, producer, users_of
from ..graph.sizes import RESHAPES
from .attention import attention_matches
from .factors import is_sum_of_products
from .match import Match
from .products import matmul_matches
from .quantized import quantized_conv_matches, quantized_matmul_matches
from .quantizing import quantize_matches
from .regions import is_reduction
from .rotary import rotary_matches
from .rows import channel_scale_matches, row_matches
from .windows import conv_matches, pool_matches

_SEARCH_OPS = ("matmul", "bmm", "conv", "all")
_FAMILIES = {"batch_matmul": "bmm", **dict.fromkeys(Conv.kinds, "conv")}
_STEP_FUNCTIONS = (
    *(f"math.{name}" for name in ("floor", "ceil", "round", "roundeven", "trunc")),
    *(f"arith.{name}" for name in ("fptosi", "fptoui", "truncf")),
)
Matcher = Callable[[Graph, Any, Container[Any]], Iterator[Match]]
Rating = Callable[[Match], int]
"""0 for a match that there is no config for, and more for a config that suits it better."""
BEST_RATING = 2


def parse_search_op(text: str) -> str:
    name = _FAMILIES.get(text.strip().lower(), text.strip().lower())
    if name not in _SEARCH_OPS:
        raise unknown("--search-op", text, _SEARCH_OPS)
    return name


@dataclass(frozen=True)
class Site:
    family: str
    """As it is written: `matmul`, `bmm`, `conv` or `other`."""
    name: str
    """Its operation's, or a description."""
    match: Match | None = None
    """None unless it is rated."""
    reason: str = ""
    """Why it cannot be read as an operation."""
    nodes: tuple[str, ...] = ()
    """What the source model calls it."""
    kind: str = ""
    weights: str = ""
    """The global that its first constant operand comes from."""

    @property
    def is_batched(self) -> bool:
        return self.family == "bmm"

    def is_selected(self, search_op: str, *, as_written: bool) -> bool:
        if as_written:
            return self.family != "other" and search_op in ("all", self.family)
        # A batch of one, or a batch that shares its weights, is a matmul too.
        return search_op in (
            "all",
            self.family,
            _FAMILIES.get(self.kind, self.kind.rpartition("_")[2]),
        )


def find_sites(graph: Graph, rate: Rating) -> list[Site]:
    """In program order. No op is part of two."""
    sites: list[Site] = []
    taken: set[Any] = set()
    results: set[Any] = set()
    stepped = _before_step_functions(graph)
    for op in graph.ops:
        if op in taken or not len(op.results) or graph.is_constant(op.results[0]):
            continue
        family, matchers = _kind_of(graph, op)
        first, best, rating, reason = None, None, 0, ""
        for matcher in matchers:
            try:
                for match in matcher(graph, op, taken) if rating < BEST_RATING else ():
                    if any(
                        producer(view.base) in taken and view.base not in results
                        for view in match.operands
                    ):
                        continue  # It looks into what another has fused.
                    is_stepped = any(r in stepped for each in match.ops for r in each.results)
                    match = replace(match, feeds_step_function=is_stepped)
                    first = first or (match if matcher is matchers[-1] else None)
                    if (own := rate(match)) > rating:
                        best, rating = match, own
                    if rating == BEST_RATING:
                        break
            except (UnreadableError, ProfilerError) as error:
                reason = str(error).rstrip(".")
        nodes = tuple(node_names(op.location))
        if named := best or first:
            if best:
                taken |= best.ops
                results.update([best.result, *best.further_results])
            operation = named.operation
            pairs = zip(operation.inputs, named.operands, strict=False)
            weights = next((graph.global_of(view) for own, view in pairs if own.is_constant), "")
            sites.append(
                Site(family or "other", operation.name, best, "", nodes, operation.kind, weights)
            )
        elif family:
            types = (str(value.type).removeprefix("tensor") for value in list(op.operands)[:2])
            description = f"{op.name} of {' and '.join(types)}"
            sites.append(
                Site(family, description, None, reason or "there is no recipe for it", nodes)
            )
    return sites


def _kind_of(graph: Graph, op: Any) -> tuple[str, list[Matcher]]:
    """The family of an op that is listed even if it cannot be read, and what may read it."""
    if op.name.startswith("iree_linalg_ext.") and op.name.endswith("attention"):
        return "other", [attention_matches] if op.name == ATTENTION else []
    if is_sum_of_products(graph, op):
        maps = linear_maps(op) or []
        if "conv" in op.name or any(len(terms) > 1 for each in maps for terms, _ in each):
            return "conv", [quantized_conv_matches, conv_matches]
        loops = [{loop for terms, _ in each for loop, _ in terms} for each in maps]
        is_batched = bool(loops and loops[0] & loops[1] & loops[-1])
        family = "other" if "mmt4d" in op.name else "bmm" if is_batched else "matmul"
        return family, [] if "mmt4d" in op.name else [
            quantized_matmul_matches,
            attention_matches,
            matmul_matches,
        ]
    if is_reduction(graph, op):
        return "", [row_matches] if op.name == SOFTMAX else [row_matches, pool_matches]
    if op.name.startswith("linalg.pooling"):
        return "", [pool_matches]
    if not graph.is_elementwise(op):
        return "", [rotary_matches] if op.name == "tensor.concat" else []
    return "", [quantize_matches if element_of(op.result) == "i8" else channel_scale_matches]


def _before_step_functions(graph: Graph) -> set[Any]:
    """The values that reach floor, round, a cast or a comparison with no sum between."""
    values: set[Any] = set()
    for op in reversed(graph.ops):
        if op.name in RESHAPES or graph.is_elementwise(op):
            body = body_of(op) if len(op.regions) else []
            if op.result in values or any(map(_is_step_function, body)):
                values.update(op.operands)
    return values


def _is_step_function(op: Any) -> bool:
    """A comparison that picks between its own operands, as a clamp does, makes no step."""
    if op.name != "arith.cmpf":
        return op.name in _STEP_FUNCTIONS
    return not all(
        user.name == "arith.select" and set(list(user.operands)[1:]) == set(op.operands)
        for user in users_of(op.result)
    )
