"""MLIR as text or bytecode, in any dialect that IREE takes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from iree.compiler import ir

from ...core.arrays import Array
from ...core.errors import ProfilerError, unknown
from ...core.sizes import Size
from ...emitters.builder import tensor_type
from ..graph.ir import functions_of, parse_file, save_bytecode
from ..model import MAIN, Model, chosen_outputs
from ..signature import Input, Sizes, axis_name
from ..weights import IMPORTED, parameter_global, write_archive
from .index_guards import guard_indices

IMPORTED_FILE, _DISPLACED = "imported.mlirbc", "main_of_the_module"
_TORCH_TENSOR = re.compile(r"!torch\.vtensor<\[(?P<sizes>[-\d?,]*)\],(?P<element>\w+)>")
_TENSOR = re.compile(r"tensor<(?P<sizes>(?:[\d?]+x)*)(?P<element>\w+)>")


def inputs_of(function: Any, names: Sequence[str] = (), prefix: str = "") -> list[Input]:
    inputs = []
    for index, kind in enumerate(function.attributes["function_type"].value.inputs):
        name = names[index] if names else f"arg{index}"
        match = _TORCH_TENSOR.fullmatch(str(kind)) or _TENSOR.fullmatch(str(kind))
        if not match:
            raise ProfilerError(
                f"its input {name} is a {kind}, and only ranked tensors of floats or integers "
                "can be fed."
            )
        sizes = re.findall(r"[-\d?]+", match["sizes"])
        shape = [
            int(s) if s.isdigit() else axis_name(prefix + name, axis)
            for axis, s in enumerate(sizes)
        ]
        inputs.append(Input.declared(name, shape, match["element"].removeprefix("s")))
    return inputs


def _result_elements(module: Any) -> dict[str, list[str]]:
    """Returns each public function's result types, with "" for one that is no tensor."""

    def element(kind: str) -> str:
        match = _TORCH_TENSOR.fullmatch(kind) or _TENSOR.fullmatch(kind)
        return match["element"].removeprefix("s") if match else ""

    return {
        name: [element(str(kind)) for kind in op.attributes["function_type"].value.results]
        for name, op in functions_of(module).items()
        if _is_public(op)
    }


def entry_point(module: Any, wanted: str | None, *, takes_first: bool = False) -> tuple[str, Any]:
    """Returns the function that is named, or else `main`, or else the only public one."""
    public = {name: op for name, op in functions_of(module).items() if _is_public(op)}
    is_clear = MAIN not in public and (len(public) == 1 or (public and takes_first))
    name = wanted or (next(iter(public)) if is_clear else MAIN)
    if name not in public:
        if wanted and public:
            raise unknown("function", name, public)
        choice = f"Name the function to run: {', '.join(public)}." if public else ""
        raise ProfilerError(f"it has {len(public)} public functions. {choice}".strip())
    return name, public[name]


def with_elements(inputs: Sequence[Input], function: Any) -> list[Input]:
    """Gives the inputs the element types of the imported function's arguments."""
    return [
        replace(each, element=own.element)
        for each, own in zip(inputs, inputs_of(function), strict=True)
    ]


def import_model(
    path: Path,
    folder: Path,
    sizes: Sizes,
    wanted: str | None,
    exposes_nodes: bool,
    kept: Sequence[str],
) -> Model:
    """One public function becomes `main`. The others' dimensions have their names in front."""
    module = parse_file(path)
    name, entry = entry_point(module, wanted, takes_first=True)
    declared: dict[str, list[Input]] = {}
    public = {key: op for key, op in functions_of(module).items() if _is_public(op) and key != name}
    for other, function in public.items():
        with suppress(ProfilerError):
            declared[other] = inputs_of(function, prefix=f"{other}.")
    own = inputs_of(
        entry, prefix=f"{name}." if any(d.startswith(f"{name}.") for d in sizes.dims) else ""
    )
    dims = [
        dim for inputs in (own, *declared.values()) for each in inputs for dim in each.dims if dim
    ]
    fixed, others = sizes.fix(own, dims), dict[str, list[Input] | None].fromkeys(public)
    with module.context, ir.Location.unknown():
        for other, inputs in declared.items():
            with suppress(ProfilerError):
                others[other] = sized = Sizes(sizes.dims).fix(inputs, dims)
                _specialize(public[other], sized)
        _specialize(entry, fixed)
        outputs = chosen_outputs([""] * len(entry.attributes["function_type"].value.results), kept)
        if kept:
            _keep_results(entry, list(outputs.values()))
        if name != MAIN:
            if MAIN in functions_of(module):
                _rename(module, MAIN, _DISPLACED)
                others = {
                    _DISPLACED if key == MAIN else key: value for key, value in others.items()
                }
            _rename(module, name, MAIN)
    guard_indices(module, {})
    save_bytecode(module, folder / IMPORTED_FILE)
    alias, results = "" if name == MAIN else name, _result_elements(module)
    results |= {alias: results[MAIN]} if alias else {}
    return Model(
        "",
        folder / IMPORTED_FILE,
        fixed,
        alias=alias,
        others=others,
        results=results,
        outputs=outputs,
    )


def load_weight(module: Any, number: int, kind: Any) -> Any:
    """Loads a numbered parameter as a torch tensor of this type, at the insertion point."""
    match = _TORCH_TENSOR.fullmatch(str(kind))
    assert match
    element = re.sub("^[su]i", "i", match["element"])
    builtin = tensor_type(list(map(int, match["sizes"].split(","))), element)
    declared = ir.Module.parse(parameter_global(weight_key(number), IMPORTED, builtin))
    module.body.append(declared.body.operations[0])
    reference = {"global": ir.FlatSymbolRefAttr.get(weight_key(number))}
    loaded = ir.Operation.create("util.global.load", [ir.Type.parse(builtin)], [], reference)
    return ir.Operation.create("torch_c.from_builtin_tensor", [kind], [loaded.result]).result


def weight_key(number: int) -> str:
    return f"weight{number}"


def saved(
    module: Any,
    weights: Sequence[Array],
    folder: Path,
    inputs: Sequence[Input],
    node_types: Mapping[str, str],
) -> Model:
    """Saves an imported module, and the weights that its `load_weight` ops refer to."""
    guard_indices(module, node_types)
    save_bytecode(module, folder / IMPORTED_FILE)
    archive = folder / "imported.irpa"
    if weights:
        write_archive(archive, {weight_key(number): each for number, each in enumerate(weights)})
    inputs = with_elements(inputs, functions_of(module)[MAIN])
    parameters = ((IMPORTED, archive),) if weights else ()
    results = _result_elements(module)
    return Model(
        "",
        folder / IMPORTED_FILE,
        inputs,
        parameters=parameters,
        node_types=node_types,
        results=results,
    )


def _is_public(function: Any) -> bool:
    attributes = function.attributes
    return "sym_visibility" not in attributes or attributes["sym_visibility"].value == "public"


def _rename(module: Any, old: str, new: str) -> None:
    ir.SymbolTable.set_symbol_name(functions_of(module)[old], new)
    for op in module.body.operations:
        ir.SymbolTable.replace_all_symbol_uses(old, new, op)


def _keep_results(function: Any, places: Sequence[int]) -> None:
    kind = function.attributes["function_type"].value
    for end in (list(block.operations)[-1].operation for block in function.regions[0].blocks):
        if end.name.endswith(".return"):
            ir.Operation.create(
                end.name, [], [end.operands[p] for p in places], ip=ir.InsertionPoint(end)
            )
            end.erase()
    kind = ir.FunctionType.get(kind.inputs, [kind.results[place] for place in places])
    function.attributes["function_type"] = ir.TypeAttr.get(kind)
    if "res_attrs" in function.attributes:
        del function.attributes["res_attrs"]


def _next_size(sizes: Iterator[Size], _: object) -> str:
    size = next(sizes)
    return str(size) if isinstance(size, int) else "?"


def _specialize(function: Any, inputs: Sequence[Input]) -> None:
    """Give the arguments static types. Canonicalizing carries them through the body."""
    block = function.regions[0].blocks[0]
    for argument, each in zip(block.arguments, inputs, strict=True):
        dynamic, sizes = argument.type, iter(each.shape)
        head, bracket, tail = re.split(r"(?<=[<\[])([\d?x,]*)(?![\[])", str(dynamic), maxsplit=1)
        text = head + re.sub(r"[\d?]+", partial(_next_size, sizes), bracket) + tail
        if text == str(dynamic):
            continue
        cast_name = "torch.tensor_static_info_cast" if text.startswith("!") else "tensor.cast"
        argument.set_type(ir.Type.parse(text))
        with ir.InsertionPoint.at_block_begin(block):
            cast = ir.Operation.create(cast_name, [dynamic], [argument])
        argument.replace_all_uses_except(cast.result, cast.operation)
    results = function.attributes["function_type"].value.results
    kind = ir.FunctionType.get([argument.type for argument in block.arguments], results)
    function.attributes["function_type"] = ir.TypeAttr.get(kind)
