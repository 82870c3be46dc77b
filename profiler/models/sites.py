"""The places in a model that a config can be applied to."""

from dataclasses import dataclass, replace
from typing import Any

from ..core.errors import ProfilerError
from ..core.operation import Operation
from .bindings import ops_of_functions
from .fusion import Fusion, fuse, names_of
from .indexing import constant_values
from .products import Product, Source, family_of, products_of


@dataclass(frozen=True)
class Reading:
    """One way to see an op, and the ops after it, as an operation."""

    operation: Operation
    sources: tuple[Source, ...]
    fusion: Fusion


@dataclass(frozen=True)
class Site:
    family: str
    """As it is written: `matmul`, `bmm`, `conv` or `other`."""
    description: str
    readings: tuple[Reading, ...] = ()
    """The best first, and the op as it is written last."""
    reason: str = ""
    """Why it has no reading."""


def find_sites(module: Any) -> list[Site]:
    """In program order."""
    ops = ops_of_functions(module)
    places = {op: place for place, op in enumerate(ops)}
    constants = constant_values(module, ops)
    sites: list[Site] = []
    taken: set[Any] = set()

    def reading(op: Any, product: Product) -> Reading:
        fusion = fuse(op, product.operation, places, taken)
        operation = replace(
            product.operation,
            constant_weights=product.rhs.value in constants,
            tail=names_of(fusion.tail, product.operation.result_type),
        )
        fused = (Source(value) for value, _ in fusion.operands)
        return Reading(operation, (product.lhs, product.rhs, *fused), fusion)

    for op in ops:
        if not (family := family_of(op)):
            continue
        types = (str(value.type).removeprefix("tensor") for value in list(op.operands)[:2])
        site = Site(family, f"{op.name} of {' and '.join(types)}")
        try:
            readings = tuple(reading(op, product) for product in products_of(op, family))
        except ProfilerError as error:
            sites.append(replace(site, reason=str(error).rstrip(".")))
            continue
        taken.update(op for each in readings for op in each.fusion.ops)
        sites.append(replace(site, readings=readings))
    return sites
