"""Running a torch program as its users do."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves, tree_unflatten

from ....core.arrays import NUMPY_TYPES, Array
from ....core.errors import quoted
from ...samples import Reference, nudged
from .state import with_state_lifted

_LIFTED = WeakKeyDictionary[ExportedProgram, ExportedProgram | None]()


def to_numpy(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().cpu().contiguous()
    is_bf16 = tensor.dtype == torch.bfloat16
    array: Array = (tensor.view(torch.int16) if is_bf16 else tensor).numpy()
    return array.view(NUMPY_TYPES["bf16"]) if is_bf16 else array


def to_tensor(array: Array) -> Any:
    if array.dtype == NUMPY_TYPES["bf16"]:
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def program_of(source: Path | ExportedProgram) -> ExportedProgram:
    """Return the program as it is built, with its state as inputs and outputs."""
    program = as_exported(source)
    if program not in _LIFTED:
        lifted = with_state_lifted(program)
        _LIFTED[program] = None if lifted is program else lifted
    return _LIFTED[program] or program


def as_exported(source: Path | ExportedProgram) -> ExportedProgram:
    return _loaded(source) if isinstance(source, Path) else source


@cache
def _loaded(path: Path) -> ExportedProgram:
    with path.open("rb") as file:
        return torch.export.load(file)


def reference(source: Path | ExportedProgram, calls: Sequence[Sequence[Array]]) -> Reference:
    program = program_of(source)
    return Reference("PyTorch", _outputs(program, program.module(check_guards=False), calls))


def nudged_outputs(
    source: Path | ExportedProgram, calls: Sequence[Sequence[Array]]
) -> list[list[Array]]:
    """Run the program with its weights moved by a few of their last places."""
    program = program_of(source)
    module = program.module(check_guards=False)
    moved = {name: to_tensor(nudged(to_numpy(each))) for name, each in module.named_parameters()}

    def call(*arguments: Any, **keywords: Any) -> Any:
        return torch.func.functional_call(module, moved, arguments, keywords)

    return _outputs(program, call, calls)


def _outputs(
    program: ExportedProgram, module: Any, calls: Sequence[Sequence[Array]]
) -> list[list[Array]]:
    outputs = []
    for arrays in calls:
        arguments, keywords = call_of(program, [to_tensor(array.copy()) for array in arrays])
        with torch.no_grad():
            leaves = tree_leaves(module(*arguments, **keywords))
        outputs.append([to_numpy(torch.as_tensor(leaf)) for leaf in leaves if leaf is not None])
    return outputs


def node_values(source: Path | ExportedProgram, arrays: Sequence[Array]) -> list[tuple[str, Array]]:
    program = program_of(source)
    nodes = shown_nodes(program)
    arguments, keywords = call_of(program, list(map(to_tensor, arrays)))
    with torch.no_grad():
        values = module_of(program, [node.name for node in nodes])(*arguments, **keywords)
    return [
        (f"{quoted(n.name)}, an {n.target}", to_numpy(v))
        for n, v in zip(nodes, values, strict=True)
    ]


def shown_nodes(program: ExportedProgram) -> list[Any]:
    nodes = program.module(check_guards=False).graph.nodes
    return [n for n in nodes if n.op == "call_function" and torch.is_tensor(n.meta.get("val"))]


def module_of(program: ExportedProgram, shown: Sequence[str]) -> Any:
    """If `shown` names any nodes, the module returns their values in place of its results."""
    module = program.module(check_guards=False)
    if shown:
        values = [node for node in module.graph.nodes if node.name in shown]
        module.graph.output_node().args = (tuple(values),)
        spec = torch.utils._pytree.tree_structure(tuple(range(len(values))))
        codegen = module.graph._codegen
        codegen.pytree_info = codegen.pytree_info._replace(out_spec=spec)
        module.recompile()
    return module


def call_of(program: ExportedProgram, tensors: Sequence[Any]) -> tuple[Any, Any]:
    given, values = iter(tensors), (node.meta.get("val") for node in user_inputs(program))
    leaves = [next(given) if torch.is_tensor(value) else value for value in values]
    arguments, keywords = tree_unflatten(leaves, program.call_spec.in_spec)
    return arguments, keywords


def user_inputs(program: ExportedProgram) -> list[Any]:
    nodes = [node for node in program.graph.nodes if node.op == "placeholder"]
    specs = program.graph_signature.input_specs
    return [node for node, spec in zip(nodes, specs, strict=True) if spec.kind.name == "USER_INPUT"]
