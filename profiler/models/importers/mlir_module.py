"""MLIR as text or bytecode, in any dialect that IREE takes."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from iree.compiler import ir

from ...core.errors import ProfilerError, unknown
from ..bindings import functions_of, parse_file
from ..signature import Input, Sizes, axis_name

_TORCH_TENSOR = re.compile(r"!torch\.vtensor<\[(?P<sizes>[-\d?,]*)\],(?P<element>\w+)>")
_TENSOR = re.compile(r"tensor<(?P<sizes>(?:[\d?]+x)*)(?P<element>\w+)>")


def save(module: Any, path: Path) -> None:
    with path.open("wb") as file:
        module.operation.write_bytecode(file)


def inputs_of(function: Any, names: Sequence[str] = ()) -> list[Input]:
    inputs = []
    for index, kind in enumerate(function.attributes["function_type"].value.inputs):
        name = names[index] if names else f"arg{index}"
        match = _TORCH_TENSOR.fullmatch(str(kind)) or _TENSOR.fullmatch(str(kind))
        if not match:
            raise ProfilerError(
                f"its input {name} is a {kind}, and only ranked tensors of reals or integers "
                "can be fed."
            )
        sizes = re.findall(r"[-\d?]+", match["sizes"])
        shape = (int(s) if s.isdigit() else axis_name(name, axis) for axis, s in enumerate(sizes))
        inputs.append(Input(name, tuple(shape), match["element"].removeprefix("s")))
    return inputs


def entry_point(module: Any, wanted: str | None) -> tuple[str, Any]:
    public = {name: op for name, op in functions_of(module).items() if _is_public(op)}
    name = wanted or ("main" if len(public) != 1 else next(iter(public)))
    if name not in public:
        if wanted and public:
            raise unknown("function", name, public)
        choice = f"Name the function to run: {', '.join(public)}." if public else ""
        raise ProfilerError(f"it has {len(public)} public functions. {choice}".strip())
    return name, public[name]


def import_mlir(path: Path, output: Path, sizes: Sizes, function_name: str | None) -> list[Input]:
    """Keep one public function, as `main`."""
    module = parse_file(path)
    name, entry = entry_point(module, function_name)
    declared = inputs_of(entry)
    fixed = sizes.fix(declared)
    with module.context, ir.Location.unknown():
        for other in functions_of(module).values():
            if other != entry:
                other.attributes["sym_visibility"] = ir.StringAttr.get("private")
        if name != "main":
            if "main" in functions_of(module):
                _rename(module, "main", "main_of_the_module")
            _rename(module, name, "main")
        if fixed != declared:
            _specialize(entry, fixed)
    save(module, output)
    return fixed


def _is_public(function: Any) -> bool:
    attributes = function.attributes
    return "sym_visibility" not in attributes or attributes["sym_visibility"].value == "public"


def _rename(module: Any, old: str, new: str) -> None:
    ir.SymbolTable.set_symbol_name(functions_of(module)[old], new)
    for op in module.body.operations:
        ir.SymbolTable.replace_all_symbol_uses(old, new, op)


def _specialize(function: Any, inputs: Sequence[Input]) -> None:
    """Give the arguments static types. Canonicalizing carries them through the body."""
    block = function.regions[0].blocks[0]
    for argument, each in zip(block.arguments, inputs, strict=True):
        dynamic, text = argument.type, str(argument.type)
        for size, declared in zip(each.sizes, re.findall(r"[\d?]+", text), strict=False):
            text = text.replace("?", str(size), declared == "?")
        cast_name = "torch.tensor_static_info_cast" if text.startswith("!") else "tensor.cast"
        argument.set_type(ir.Type.parse(text))
        with ir.InsertionPoint.at_block_begin(block):
            cast = ir.Operation.create(cast_name, [dynamic], [argument])
        argument.replace_all_uses_except(cast.result, cast.operation)
    results = function.attributes["function_type"].value.results
    kind = ir.FunctionType.get([argument.type for argument in block.arguments], results)
    function.attributes["function_type"] = ir.TypeAttr.get(kind)
