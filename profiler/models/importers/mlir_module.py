"""MLIR as text or bytecode, in any dialect that IREE takes."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from iree.compiler import ir

from ...core.errors import ProfilerError, unknown
from ...core.sizes import Size
from ..graph.files import parse_file, save_bytecode
from ..graph.ir import functions_of
from ..model import MAIN, Model, chosen_outputs
from ..signature import Input, Sizes
from .index_guards import guard_indices
from .saving import IMPORTED_FILE
from .signatures import inputs_of, is_public, result_elements, set_signature
from .strided_inserts import separate_pads_from_strided_inserts

_DISPLACED = "main_of_the_module"


def entry_point(module: Any, wanted: str | None, *, takes_first: bool = False) -> tuple[str, Any]:
    """Return the function that is named, or else `main`, or else the only public one."""
    public = {name: op for name, op in functions_of(module).items() if is_public(op)}
    is_clear = MAIN not in public and (len(public) == 1 or (public and takes_first))
    name = wanted or (next(iter(public)) if is_clear else MAIN)
    if name not in public:
        if wanted and public:
            raise unknown("function", name, public)
        choice = f"Name the function to run: {', '.join(public)}." if public else ""
        raise ProfilerError(f"it has {len(public)} public functions. {choice}".strip())
    return name, public[name]


def import_model(
    path: Path,
    folder: Path,
    sizes: Sizes,
    wanted: str | None,
    shown: Sequence[str],
    kept: Sequence[str],
    last_logits: bool = False,
) -> Model:
    """One public function becomes `main`. The others' dimensions have their names in front."""
    if last_logits:
        raise ProfilerError("--last-logits is for ONNX and PyTorch models. Drop it.")
    module = parse_file(path)
    name, entry = entry_point(module, wanted, takes_first=True)
    declared: dict[str, list[Input]] = {}
    public = {key: op for key, op in functions_of(module).items() if is_public(op) and key != name}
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
    separate_pads_from_strided_inserts(module)
    save_bytecode(module, folder / IMPORTED_FILE)
    alias, results = "" if name == MAIN else name, result_elements(module)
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
    set_signature(function, [kind.results[place] for place in places])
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
    set_signature(function)
