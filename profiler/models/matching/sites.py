"""The places in a model that a config can be applied to."""

from dataclasses import dataclass, replace
from typing import Any

from ...core.errors import ProfilerError, unknown
from ...operations.base import Operation
from ..bindings import ops_of_functions
from ..indexing import constant_values
from .fusion import Fusion, fuse, names_of
from .products import ProductMatch, Source, family_of, products_of
from .softmax import match_softmax
from .transpose import match_transpose

_SEARCH_OPS = ("matmul", "bmm", "conv", "all")
_FAMILIES = {"batch_matmul": "bmm", "conv2d": "conv"}


def parse_search_op(text: str) -> str:
    name = _FAMILIES.get(text.strip().lower(), text.strip().lower())
    if name not in _SEARCH_OPS:
        raise unknown("--search-op", text, _SEARCH_OPS)
    return name


@dataclass(frozen=True)
class Match:
    """One way to see an op, and the ops after it, as an operation."""

    operation: Operation
    sources: tuple[Source, ...]
    fusion: Fusion


@dataclass(frozen=True)
class Site:
    family: str
    """As it is written: `matmul`, `bmm`, `conv` or `other`."""
    description: str
    matches: tuple[Match, ...] = ()
    """The best first, and the op as it is written last."""
    reason: str = ""
    """Why it has no match."""

    @property
    def is_batched(self) -> bool:
        return self.family == "bmm"

    def is_selected(self, search_op: str, *, as_written: bool) -> bool:
        if as_written:
            return self.family != "other" and search_op in ("all", self.family)
        # A batch of one, or a batch that shares its weights, is a matmul too.
        kinds = {_FAMILIES.get(m.operation.kind, m.operation.kind) for m in self.matches}
        return search_op in ("all", self.family, *kinds)


def find_sites(module: Any) -> list[Site]:
    """In program order."""
    ops = ops_of_functions(module)
    places = {op: place for place, op in enumerate(ops)}
    constants = constant_values(module, ops)
    sites: list[Site] = []
    taken: set[Any] = set()

    products: set[Any] = set()

    def match(op: Any, product: ProductMatch) -> Match:
        fusion = fuse(op, product.operation, places, taken)
        operation = replace(
            product.operation,
            constant_weights=product.rhs.value in constants,
            tail=names_of(fusion.epilogue, product.operation.result_type),
        )
        fused = (Source(value) for value, _ in fusion.operands)
        return Match(operation, (product.lhs, product.rhs, *fused), fusion)

    for op in ops:
        if not (family := family_of(op)):
            is_plain = op.name.startswith("linalg.") and len(op.results) == 1 and op not in taken
            if found := is_plain and (match_softmax(op) or match_transpose(op, products)):
                whole = Match(found[0], (Source(found[1]),), Fusion(op.result, [op]))
                sites.append(Site("other", found[0].name, (whole,)))
            continue
        types = (str(value.type).removeprefix("tensor") for value in list(op.operands)[:2])
        site = Site(family, f"{op.name} of {' and '.join(types)}")
        try:
            matches = tuple(match(op, product) for product in products_of(op, family))
        except ProfilerError as error:
            sites.append(replace(site, reason=str(error).rstrip(".")))
            continue
        taken.update(op for each in matches for op in each.fusion.ops)
        products.update(each.fusion.result for each in matches)
        sites.append(replace(site, matches=matches))
    return sites
