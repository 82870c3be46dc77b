"""Giving a module a second entry point that also returns the values at its cuts."""

from iree.compiler import ir

from ..graph.ir import Module, functions_of
from ..model import MAIN

WITNESS = "witness"
_SHARED = "shared"


def add_witness(module: Module, cuts: int) -> None:
    """Move the last results of `main` to the witness. Both then call one copy of the body, since
    two copies would be fused otherwise, and differ in their last bits."""
    shared = functions_of(module)[MAIN]
    kind = ir.FunctionType(shared.attributes["function_type"].value)
    ir.SymbolTable.set_symbol_name(shared, _SHARED)
    shared.attributes["sym_visibility"] = ir.StringAttr.get("private", module.context)
    shared.attributes["inlining_policy"] = ir.Attribute.parse("#util.inline.never", module.context)
    names = [f"%in{place}" for place in range(len(kind.inputs))]
    arguments = ", ".join(f"{name}: {each}" for name, each in zip(names, kind.inputs, strict=True))

    def entry(name: str, count: int) -> str:
        types = ", ".join(map(str, kind.results[:count]))
        return f"""util.func public @{name}({arguments}) -> ({types}) {{
          %all:{len(kind.results)} = util.call @{_SHARED}({", ".join(names)}) : {kind}
          util.return {", ".join(f"%all#{place}" for place in range(count))} : {types}
        }}"""

    entries = entry(MAIN, len(kind.results) - cuts), entry(WITNESS, len(kind.results))
    declaration = f"util.func private @{_SHARED}{kind}"
    parsed = ir.Module.parse("\n".join([*entries, declaration]), module.context)
    for function in functions_of(parsed).values():
        function.clone(ir.InsertionPoint(module.body))
