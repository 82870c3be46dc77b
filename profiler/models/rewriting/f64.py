"""Deciding whether a module's f64 must be kept from IREE, which demotes it by default."""

from ...recipes.programs import KEEP_F64
from ..graph.ir import Module, element_of, functions_of, ops_of_functions


def f64_flags(module: Module) -> list[str]:
    """Keep f64 in a signature or in a tensor of data. Stray scalars are best demoted."""
    signatures = (str(each.attributes["function_type"]) for each in functions_of(module).values())
    values = (value for op in ops_of_functions(module) for value in (*op.operands, *op.results))
    has_f64 = any("f64" in each for each in signatures) or any(
        element_of(each) == "f64" and getattr(each.type, "rank", 0) for each in values
    )
    return [KEEP_F64] if has_f64 else []
