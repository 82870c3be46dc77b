"""Running a torch program as its users do."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves, tree_unflatten

from ....core.arrays import NUMPY_TYPES, Array
from ....core.errors import quoted
from ...dataflow import Dataflow, Probe, Step, stabilizing_cuts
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
    program, outputs = program_of(source), []
    module = program.module(check_guards=False)
    for arrays in calls:
        arguments, keywords = call_of(program, [to_tensor(array.copy()) for array in arrays])
        with torch.no_grad():
            outputs.append(_arrays_in(module(*arguments, **keywords)))
    return Reference("PyTorch", outputs)


def _arrays_in(results: Any) -> list[Array]:
    return [to_numpy(torch.as_tensor(leaf)) for leaf in tree_leaves(results) if leaf is not None]


def dataflow(source: Path | ExportedProgram) -> Dataflow:
    graph = program_of(source).module(check_guards=False).graph
    steps = {
        node.name: Step(
            f"{quoted(node.name)}, an {node.target}",
            [each.name for each in node.all_input_nodes],
            torch.is_tensor(node.meta.get("val")),
        )
        for node in graph.nodes
        if node.op == "call_function"
    }
    return Dataflow(steps, [each.name for each in graph.output_node().all_input_nodes])


class _Probing(torch.fx.Interpreter):  # type: ignore[misc]
    def __init__(self, module: Any, probe: Probe, at_cuts: Sequence[Any]) -> None:
        super().__init__(module)
        self._is_nudged, self._given = probe.is_nudged, dict(zip(probe.cuts, at_cuts, strict=True))
        self.shown: dict[str, Any] = dict.fromkeys(probe.shown)

    def run_node(self, n: Any) -> Any:
        value = super().run_node(n)
        if self._is_nudged and n.op == "get_attr" and isinstance(value, torch.nn.Parameter):
            value = to_tensor(nudged(to_numpy(value)))
        if n.name in self.shown:
            self.shown[n.name] = value.clone()  # A later node may work in place.
        return self._given.get(n.name, value)


def probed(
    source: Path | ExportedProgram, calls: Sequence[Sequence[Array]], probe: Probe
) -> list[list[Array]]:
    program, found = program_of(source), []
    module = program.module(check_guards=False)
    for arrays in calls:
        tensors, count = [to_tensor(each.copy()) for each in arrays], len(arrays) - len(probe.cuts)
        probing = _Probing(module, probe, tensors[count:])
        with torch.no_grad():
            results = probing.run(*_leaves(program, tensors[:count]), enable_io_processing=False)
        found.append(_arrays_in([results, [probing.shown[name] for name in probe.shown]]))
    return found


def cuts_for(source: Path | ExportedProgram, arrays: Sequence[Array]) -> list[str]:
    return stabilizing_cuts(dataflow(source), partial(probed, source), arrays)


def module_of(program: ExportedProgram, shown: Sequence[str]) -> Any:
    """If `shown` names any nodes, the module returns their values in place of its results."""
    module = program.module(check_guards=False)
    if shown:
        nodes = {node.name: node for node in module.graph.nodes}
        values = [nodes[name] for name in shown]
        module.graph.output_node().args = (tuple(values),)
        spec = torch.utils._pytree.tree_structure(tuple(range(len(values))))
        codegen = module.graph._codegen
        codegen.pytree_info = codegen.pytree_info._replace(out_spec=spec)
        module.recompile()
    return module


def call_of(program: ExportedProgram, tensors: Sequence[Any]) -> tuple[Any, Any]:
    arguments, keywords = tree_unflatten(_leaves(program, tensors), program.call_spec.in_spec)
    return arguments, keywords


def _leaves(program: ExportedProgram, tensors: Sequence[Any]) -> list[Any]:
    given, values = iter(tensors), (node.meta.get("val") for node in user_inputs(program))
    return [next(given) if torch.is_tensor(value) else value for value in values]


def user_inputs(program: ExportedProgram) -> list[Any]:
    nodes = [node for node in program.graph.nodes if node.op == "placeholder"]
    specs = program.graph_signature.input_specs
    return [node for node, spec in zip(nodes, specs, strict=True) if spec.kind.name == "USER_INPUT"]
